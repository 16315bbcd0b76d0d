"""The config of the trainer's tests, and of the sample run in each stored format."""

from jaxrestore.architectures import Block, EAMambaConfig
from jaxrestore.config import Optimizer, Stage, Validation, load_config

config = load_config("demo").changed(
    {
        "model": EAMambaConfig(
            width=8, depths=(0, 1), refinement=0, block=Block(directions=1, states=2)
        ),
        "loss": "mse",
        "optimizer": Optimizer(lr=3e-3, ema=0.9),
        "steps": 240,
        "stages": (Stage(1, crop=16, batch=5), Stage(1, crop=24, batch=4)),
        "validation": Validation(every=80, crop=32),
        "checkpoint_every": 20,
        "keep_every": 100,
    }
)
