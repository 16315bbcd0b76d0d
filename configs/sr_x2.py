"""EAMambaSR for x2 super-resolution, on DIV2K with its bicubic inputs."""

from jaxrestore.architectures import EAMambaSRConfig
from jaxrestore.config import Config, Optimizer, Schedule, Stage

config = Config(
    task="super-resolution",
    model=EAMambaSRConfig(scale=2),
    steps=500_000,
    stages=(Stage(1, crop=64, batch=64),),
    optimizer=Optimizer(lr=2e-4, weight_decay=0),
    schedule=Schedule(hold=1, halve_at=(0.5, 0.8, 0.9, 0.95)),
)
