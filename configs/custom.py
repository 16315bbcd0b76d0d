"""A mid-sized EAMamba for your own images. It holds out 5% of them for validation.

Pairs:         --data.inputs DIR --data.targets DIR
Clean images:  --data.targets DIR --data.degradation.noise 0 30   (or blur, jpeg, downscale, haze)
Fine-tuning:   add --init-from MODEL --optimizer.lr 5e-4
Add --task denoise, deblur, derain or super-resolution to enable tiling in `restore`.
"""

from jaxrestore.architectures import EAMambaConfig
from jaxrestore.config import Config, Optimizer, Schedule, Stage, Validation

config = Config(
    model=EAMambaConfig(width=32, depths=(1, 2, 2, 4), refinement=1),
    validation=Validation(holdout=0.05, every=1000, crop=256, limit=200),
    zero_output=True,
    steps=20_000,
    stages=(Stage(1, crop=128, batch=8),),
    optimizer=Optimizer("muon", lr=2e-3, weight_decay=0.01),
    schedule=Schedule(warmup=0.02, hold=0.2),
)
