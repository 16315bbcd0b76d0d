"""EAMamba for x3 super-resolution, on RealSR."""

from jaxrestore.config import load_config

config = load_config("realsr_x2").changed({"data.scale": 3})
