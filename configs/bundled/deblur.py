"""The bundled `deblur`, on synthetic camera shake. See docs/bundled.md for the training data."""

from jaxrestore.architectures import Block, Compute, EAMambaConfig
from jaxrestore.config import Config, Data, Degradation, Optimizer, Schedule, Stage, Validation
from jaxrestore.losses import FFT

config = Config(
    task="deblur",
    model=EAMambaConfig(
        width=32, patch=2, depths=(1, 2, 2), refinement=0, block=Block(directions=2, states=4)
    ),
    compute=Compute(precision="tf32", remat=False),
    data=Data(
        layout="clean",
        degradation=Degradation(
            shake=(1, 22),
            noise=(0.3, 1.5),
            flat=0.03,
            jpeg=(80, 98),
            jpeg_instead=0.3,
            untouched=0.03,
        ),
        threads=1,
    ),
    validation=Validation(holdout=24, every=5000, crop=256),
    loss=("l1", FFT(weight=0.02)),
    optimizer=Optimizer("muon", lr=1.5e-3, betas=(0.9, 0.99), weight_decay=0.05, clip=1, ema=0.997),
    schedule=Schedule(warmup=0.01, hold=0.4, final_lr=1e-5),
    zero_output=True,
    steps=32_000,
    # Small patches converge faster at first, but cannot contain a long blur kernel.
    stages=(Stage(4, crop=64, batch=8), Stage(3, crop=96, batch=4), Stage(3, crop=144, batch=2)),
)
