"""A small denoiser that trains on three photographs in a minute, and validates on a fourth."""

from pathlib import Path

from jaxrestore.architectures import Compute, EAMambaConfig
from jaxrestore.config import Config, Data, Degradation, Optimizer, Schedule, Stage, Validation

config = Config(
    task="denoise",
    model=EAMambaConfig(width=16, depths=(1, 1), refinement=0),
    compute=Compute(precision="tf32", remat=False),
    data=Data(
        root=Path(__file__).parent / "photos",
        layout="clean",
        degradation=Degradation(noise=(25, 25)),
    ),
    validation=Validation(every=200, crop=None),
    optimizer=Optimizer("muon", lr=1e-2, clip=None, ema=0.95),
    schedule=Schedule(warmup=0.05, hold=0.2),
    zero_output=True,
    steps=600,
    stages=(Stage(1, crop=32, batch=8),),
)
