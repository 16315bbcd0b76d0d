"""The network of the bundled `underwater`. See docs/bundled.md for the training data."""

from jaxrestore.architectures import Compute, PixMambaConfig
from jaxrestore.config import Config, Data, Optimizer, Schedule, Stage, Validation

config = Config(
    task="underwater",
    model=PixMambaConfig(
        width=64,
        states=4,
        input_skip=True,
        pixel_stages=1,
        pixel_states=4,
        pixel_directions=2,
        position=False,
        pixel_position=False,
    ),
    compute=Compute(precision="tf32", remat=False),
    # A downscaled image suffices to estimate the color cast; color transfer preserves the detail.
    data=Data(resize=96, zoom_out=(1.15, 1.7), augment="flip", threads=1),
    validation=Validation(holdout=40, every=2000, crop=64),
    loss="psnr",
    optimizer=Optimizer("muon", lr=3e-3, betas=(0.9, 0.99), weight_decay=0.05, clip=30, ema=0.997),
    schedule=Schedule(warmup=0.02, hold=0.1, final_lr=1e-5),
    zero_output=True,
    steps=11_000,
    stages=(Stage(1, crop=64, batch=12),),
)
