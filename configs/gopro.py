"""EAMamba for motion deblurring, on GoPro. The paper also scores this model on HIDE."""

from jaxrestore.config import Config, Data, Validation

config = Config(task="deblur", data=Data(subset="gopro"), validation=Validation(subset="gopro"))
