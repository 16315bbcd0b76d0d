"""Quality metrics for (height, width, channels) images of uint8, uint16 or floats in [0, 1]."""

from jaxrestore.metrics.reference import (
    luma,
    mse,
    psnr,
    ssim_eamamba,
    ssim_gaussian,
    ssim_matlab,
    ssim_uniform,
)
from jaxrestore.metrics.underwater import uciqe, uiqm

__all__ = [
    "luma",
    "mse",
    "psnr",
    "ssim_eamamba",
    "ssim_gaussian",
    "ssim_matlab",
    "ssim_uniform",
    "uciqe",
    "uiqm",
]
