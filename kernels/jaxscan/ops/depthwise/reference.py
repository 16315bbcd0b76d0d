"""The operands and the reference implementation of the depthwise convolution."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

TAP_COUNT = 9
BIAS_ROW = TAP_COUNT
"""The index of the bias in `Taps`."""
TAP_ROWS = TAP_COUNT + 1

type Images = Float[Array, "b h w c"]
type Taps = Float[Array, "10 c"]
"""The nine filter taps in row-major order, followed by the bias."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """The arguments of `depthwise_conv3x3`, with the weight and the bias in one array."""

    x: Images
    taps: Taps
    silu: bool = dataclasses.field(metadata={"static": True})


def extract_neighbours(x: Images) -> list[Images]:
    """Returns x shifted to each of the nine taps in row-major order, with zero padding."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return [
        padded[:, i : i + height, j : j + width] for i, j in itertools.product(range(3), repeat=2)
    ]


def correlate_taps(x: Images, taps: Taps) -> Images:
    """Returns the convolution before SiLU, in a form that XLA fuses, unlike a grouped one."""
    products = (neighbour * taps[i] for i, neighbour in enumerate(extract_neighbours(x)))
    return sum(products, taps[BIAS_ROW])


def flip_taps(taps: Taps) -> Taps:
    """Returns the taps of the transposed convolution, with a zero bias."""
    return jnp.pad(taps[TAP_COUNT - 1 :: -1], ((0, 1), (0, 0)))


def depthwise_ref(operands: Operands) -> Images:
    """Returns the convolution, through SiLU if `operands.silu`, in the dtype of x."""
    y = correlate_taps(operands.x, operands.taps)
    return (jax.nn.silu(y) if operands.silu else y).astype(operands.x.dtype)
