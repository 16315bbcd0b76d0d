"""EAMamba for x2 super-resolution, on RealSR. Smaller inputs are upscaled to the target's size."""

from jaxrestore.config import Config, Data, Schedule

config = Config(
    task="super-resolution",
    data=Data(layout="realsr", scale=2),
    steps=30_000,
    stages=Config().stages[:1],
    schedule=Schedule(hold=1),
)
