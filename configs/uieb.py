"""PixMamba for underwater enhancement: 800 epochs of UIEB's 800 training pairs."""

from jaxrestore.architectures import PixMambaConfig
from jaxrestore.config import Config, Data, Optimizer, Schedule, Stage, Validation

config = Config(
    task="underwater",
    model=PixMambaConfig(),
    data=Data(resize=256, augment="flip"),
    validation=Validation(holdout=90 / 890, every=50, crop=None, best=("psnr", "ssim")),
    loss="charbonnier",
    steps=40_000,
    stages=(Stage(1, crop=256, batch=16),),
    pixels_per_pass=16 * 256**2,  # One microbatch, for batch norm's statistics.
    optimizer=Optimizer(lr=4e-4, weight_decay=0.5, clip=None, ema=None),
    schedule=Schedule(warmup=20 / 800, warmup_stairs=20, hold=0, cosine=1, final_lr=0),
)
