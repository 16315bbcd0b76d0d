"""EAMamba for blind Gaussian denoising, on DIV2K, Flickr2K, WED and BSD400."""

from jaxrestore.config import Config, Data, Degradation, Validation

config = Config(
    task="denoise",
    data=Data(layout="clean", degradation=Degradation(noise=(0, 50))),
    validation=Validation(subset="mcmaster", noise=50),
)
