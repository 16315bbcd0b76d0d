"""The bundled `dehaze`. See docs/bundled.md for the training data."""

from jaxrestore.architectures import Compute, PixMambaConfig
from jaxrestore.config import Config, Data, Degradation, Optimizer, Schedule, Stage, Validation

config = Config(
    task="dehaze",
    model=PixMambaConfig(
        width=32,
        states=4,
        input_skip=True,
        position=False,
        pixel_branch=False,
        # The darkest value of 99.5% of the clear training images is below this.
        haze_threshold=0.15,
    ),
    compute=Compute(precision="tf32", remat=False),
    data=Data(
        layout="clean",
        # A downscaled image suffices to estimate the haze; color transfer preserves the detail.
        zoom_out=(3, 14),
        degradation=Degradation(
            haze=(0.1, 0.7), depth=0.9, auto_exposure=0.4, noise=(0, 1), untouched=0.2, faded=0.15
        ),
        augment="flip",
        threads=1,
    ),
    validation=Validation(holdout=120, every=1000, crop=48),
    loss="l1",
    optimizer=Optimizer("muon", lr=3e-3, betas=(0.9, 0.99), weight_decay=0.1, clip=1, ema=0.997),
    schedule=Schedule(warmup=0.02, hold=0.1, final_lr=1e-5),
    zero_output=True,
    steps=6000,
    stages=(Stage(1, crop=48, batch=16),),
)
