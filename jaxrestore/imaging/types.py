"""Type aliases for images of shape (height, width, channels)."""

import numpy as np
from jaxtyping import Float32, Shaped

type ImageArray = Shaped[np.ndarray, "h w c"]
"""uint8, uint16, or floats in [0, 1]."""
type FloatImage = Float32[np.ndarray, "h w c"]
