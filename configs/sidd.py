"""EAMamba for real-world denoising, on SIDD.

--data.root must contain SIDD Medium sRGB and the validation .mat files.
"""

from jaxrestore.config import Config, Stage

# The authors' patches stop growing at 256x256, so that stage also takes the steps of the later two.
*early_stages, last_stage = Config().stages[:4]

config = Config(
    task="denoise", stages=(*early_stages, Stage(144, last_stage.crop, last_stage.batch))
)
