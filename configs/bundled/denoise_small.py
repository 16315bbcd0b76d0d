"""The network of the bundled `denoise-small`. See docs/bundled.md for the training data."""

from jaxrestore.architectures import Compute, EAMambaConfig
from jaxrestore.config import Config, Data, Degradation, Optimizer, Schedule, Stage, Validation

config = Config(
    task="denoise",
    model=EAMambaConfig(width=32, depths=(1, 2, 2), refinement=0),
    compute=Compute(precision="tf32", remat=False),
    data=Data(
        layout="clean",
        degradation=Degradation(
            noise=(0, 55),
            camera=0.3,
            uneven=0.08,
            hot=0.12,
            flat=0.12,
            jpeg=(10, 60),
            jpeg_instead=0.07,
            untouched=0.03,
            vivid=0.03,
            stars=0.015,
        ),
        threads=1,
    ),
    validation=Validation(holdout=24, every=2000, crop=256, noise=25),
    loss="psnr",
    optimizer=Optimizer("muon", lr=3e-3, betas=(0.9, 0.99), weight_decay=0.03, clip=30, ema=0.997),
    schedule=Schedule(warmup=0.02, hold=0.1, final_lr=1e-5),
    zero_output=True,
    steps=21_000,
    # The large patches of the last stages adapt the scan to the sequence lengths of full images.
    stages=(Stage(8, 48, 8), Stage(4, 64, 8), Stage(2, 96, 4), Stage(1, 160, 2)),
)
