"""EAMambaSR for x4 super-resolution, on DIV2K with its bicubic inputs."""

from jaxrestore.config import load_config

config = load_config("sr_x2").changed({"model.scale": 4})
