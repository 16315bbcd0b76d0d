"""The bundled `upscale-x4`. See docs/bundled.md for the training data."""

from jaxrestore.architectures import Block, Compute, EAMambaSRConfig
from jaxrestore.config import Config, Data, Degradation, Optimizer, Schedule, Stage, Validation
from jaxrestore.degradations.steps import CameraNoise, JpegCompression, LensBlur, Sharpen

config = Config(
    task="super-resolution",
    model=EAMambaSRConfig(
        scale=4, width=64, depths=(2, 2), block=Block(directions=2, states=2), upsampler="direct"
    ),
    compute=Compute(precision="tf32", remat=False),
    data=Data(
        layout="clean",
        crop_candidates=2,
        degradation=Degradation(
            resampling=("bicubic", "bilinear", "box", "lanczos"),
            extra=(
                LensBlur(sigma=(1.2, 3.8), probability=0.8),
                CameraNoise(sigma=(0.5, 4), probability=0.5),
                Sharpen(probability=0.65),
                JpegCompression(quality=(60, 96), probability=0.45),
            ),
            # These patches get only bicubic downscaling, like an image that was resized.
            untouched=0.42,
            flat=0.04,
            vivid=0.02,
        ),
        threads=1,
    ),
    validation=Validation(holdout=24, every=1500, crop=64),
    loss="psnr",
    optimizer=Optimizer(
        "muon", lr=2.5e-3, betas=(0.9, 0.99), weight_decay=0.05, clip=30, ema=0.997
    ),
    schedule=Schedule(warmup=0.02, hold=0.15, final_lr=1e-5),
    zero_output=True,
    steps=17_000,
    # The large patches of the last stages adapt the scan to the sequence lengths of full images.
    stages=(Stage(7, crop=32, batch=5), Stage(2, crop=48, batch=3), Stage(1, crop=72, batch=2)),
)
