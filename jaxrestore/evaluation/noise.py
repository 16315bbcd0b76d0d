"""The noise of EAMamba's Gaussian benchmark: `torch.randn` on a CPU, after seeding with 2454."""

import functools

import numpy as np

from jaxrestore.imaging.types import FloatImage

_SEED = 2454
_MANTISSA_RANGE = 1 << 24
_BOX_MULLER_LANES = 8
"""PyTorch transforms blocks of 16 uniform values: 8 radii, followed by 8 angles."""


@functools.lru_cache(maxsize=2)
def generate_unit_noise(height: int, width: int, channels: int = 3) -> FloatImage:
    """Returns standard normal noise of (height, width, channels), equal for all images of a size.

    The element count must be a multiple of 16. The benchmark pads sizes to multiples of 8.
    """
    mersenne_twister = np.random.RandomState(_SEED)
    bits = mersenne_twister.randint(0, 1 << 32, channels * height * width, dtype=np.uint32)
    uniform = ((bits % _MANTISSA_RANGE) / _MANTISSA_RANGE).reshape(-1, 2, _BOX_MULLER_LANES)
    radius, angle = np.sqrt(-2 * np.log1p(-uniform[:, 0])), 2 * np.pi * uniform[:, 1]
    normal = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    return normal.reshape(channels, height, width).transpose(1, 2, 0).astype(np.float32)
