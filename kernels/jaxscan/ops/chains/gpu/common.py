"""The kernel base class, the tile norm and the launch function that both chains share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxscan.backends.gpu import backend as gpu_backend
from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.rows import add_values, multiply_values
from jaxscan.backends.gpu.tensor_cores import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    Fragment,
    WarpTile,
    WeightTable,
    get_column_sums_shape,
    map_rows,
    reduce_column_sums,
)
from jaxscan.backends.gpu.threads import Launch, Pointers, Threads, make_output_spec
from jaxscan.backends.op import Kernel, Op
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.chains.definition import RoundedMatmuls
from jaxscan.ops.chains.operands import GatedLinearOperands, Norm, NormLinearOperands, Options
from jaxscan.ops.norm.rows import StandardizedRow, standardize_row

MAX_REGISTER_CHANNELS = 128
"""The widest rows that a warp holds in registers, several at a time."""
MAX_LOOP_CHANNELS = 512
"""The widest rows that a kernel loops over. Larger weights do not fit in the L1 cache."""

# With fewer rows, one value that rounds the other way could fail a bfloat16 self-check.
_SELF_CHECK_BLOCKS = 16


class GpuChain[T: (NormLinearOperands, GatedLinearOperands)](Kernel[T]):
    """The base class of the chains' kernels."""

    backend = gpu_backend.GPU
    definition: ClassVar[Callable[..., Any]]

    def get_input(self, operands: T) -> Array:
        """Returns the array that the chain starts from."""
        raise NotImplementedError

    def get_widths(self, operands: T) -> tuple[list[int], list[int]]:
        """Returns the channel counts that are held in registers, and those looped over."""
        raise NotImplementedError

    def get_unsupported_reason(self, operands: T) -> str | None:
        if operands.options.dtype not in ("float32", "bfloat16"):
            return f"dtype must be float32 or bfloat16, got {operands.options.dtype}"
        if any(norm.bias is None for norm in operands.norms):
            return "every norm's bias must be an array, got None"
        limits = MAX_REGISTER_CHANNELS, MAX_LOOP_CHANNELS
        for widths, limit in zip(self.get_widths(operands), limits, strict=True):
            for width in widths:
                if width % BLOCK_COLUMNS or not 0 < width <= limit:
                    return (
                        f"each channel count must be a multiple of {BLOCK_COLUMNS} up to {limit},"
                        f" got {width}"
                    )
        widest = max(width for widths in self.get_widths(operands) for width in widths)
        return gpu_backend.get_size_limit_reason(
            2 * widest * (count_rows(self.get_input(operands)) + BLOCK_ROWS)
        )

    def is_faster_than_xla(self, operands: T) -> bool:
        return gpu_backend.should_fuse_layers(self.get_input(operands).size)

    def make_test_problem(self, operands: T) -> tuple[Kernel[T], T]:
        pixels = self.get_input(operands).shape[:-1]
        row_count = _SELF_CHECK_BLOCKS * BLOCK_ROWS
        if math.prod(pixels) % BLOCK_ROWS:  # Keep the masks of a partial last block.
            row_count -= 5

        def shrink_leaf(path: Any, x: Any) -> jax.ShapeDtypeStruct:
            is_activation = len(path) == 1 and path[0].name in ("x", "y", "gate")
            shape = (row_count, x.shape[-1]) if is_activation else x.shape
            return jax.ShapeDtypeStruct(shape, x.dtype)

        return self, jax.tree.map_with_path(shrink_leaf, operands)

    def get_reference(self, op: Op[T], specs: T) -> Callable[[T], Any]:
        layers = RoundedMatmuls(dataclasses.replace(specs.options, dtype="float64"), "reference")
        return functools.partial(type(self).definition, layers)

    def has_reduced_precision(self, specs: Any) -> bool:
        return specs.options.precision != "float32" or super().has_reduced_precision(specs)


def count_rows(x: Array) -> int:
    """Returns the number of pixels in x, an array of shape (*pixels, channels)."""
    return math.prod(x.shape[:-1])


def get_norm_entries(name: str, norm: Norm) -> dict[str, Any]:
    """Returns a norm's entries in a `WeightTable`."""
    return {f"{name}.weight": norm.weight, f"{name}.bias": norm.bias}


class TileNorm:
    """A layer norm of a tile, whose parameters are those of `get_norm_entries(name)`."""

    def __init__(self, tile: WarpTile, name: str, x: Fragment, epsilon: float) -> None:
        self._tile, self._name = tile, name
        self._rows = [standardize_row(tile.group, row, epsilon) for row in x]

    def compute_output(self) -> Fragment:
        """Returns x_hat * weight + bias."""
        weight, bias = (self._tile.load_vector(f"{self._name}.{x}") for x in ("weight", "bias"))
        return [row.apply_affine(weight, bias) for row in self._rows]

    def backpropagate(self, dy: Fragment, dresidual: Callable[[], Fragment] | None) -> Fragment:
        """Returns the gradient of x, and stores the parameters' partial sums under the name.

        `dresidual` loads another gradient of x to add. It is called last, to save registers.
        """
        x_hat = [row.x_hat for row in self._rows]
        self._tile.store_column_sums(self._name, map_rows(multiply_values, dy, x_hat), dy)
        weight = self._tile.load_vector(f"{self._name}.weight")
        dx_hat = [multiply_values(row, weight) for row in dy]
        dx = list(map(StandardizedRow.backpropagate, self._rows, dx_hat))
        return map_rows(add_values, dx, dresidual()) if dresidual else dx


def run_tiles(
    name: str,
    body: Callable[[WarpTile], None],
    options: Options,
    weights: Mapping[str, Array],
    inputs: dict[str, Array],
    outputs: Mapping[str, tuple[int, Any]],
    differentiated_norms: tuple[str, ...] = (),
    overwritten_input: str | None = None,
) -> dict[str, Any]:
    """Launches `body` on every tile of `inputs`, arrays of (*pixels, channels).

    Args:
        name: The kernel's name.
        body: The program of one warp.
        options: The precision, and the alignment of x.
        weights: The entries of the `WeightTable`.
        inputs: The arrays that `body` loads.
        outputs: The channel count and the dtype of each array of pixels that `body` stores.
        differentiated_norms: The norms that `body` backpropagates through. The result has a `Norm`
            of gradients under each of these names.
        overwritten_input: As for `Launch`.

    Returns:
        The outputs and the norms' gradients, by name.
    """
    pixels = next(iter(inputs.values())).shape[:-1]
    row_count, table = math.prod(pixels), WeightTable(weights, options.precision)
    block_count = ceil_div(row_count, BLOCK_ROWS)
    specs = {key: make_output_spec((*pixels, n), dtype) for key, (n, dtype) in outputs.items()}
    for norm in differentiated_norms:
        channels = weights[f"{norm}.weight"].size
        specs[norm] = make_output_spec(get_column_sums_shape(block_count, channels))

    def program(threads: Threads, memory: Pointers) -> None:
        body(WarpTile(threads, memory, table, row_count))

    program.__name__ = name
    aligned = ("x", "dx") if options.x_is_aligned else ()
    inputs = inputs | {"weights": table.pack()}
    results = launcher.run_launch(
        Launch(program, block_count, inputs, specs, {}, aligned, overwritten_input)
    )
    return results | {n: Norm(*reduce_column_sums(results[n])) for n in differentiated_norms}


def compute_weight_gradient(
    x: Float[Array, "*pixels inputs"], dy: Float[Array, "*pixels outputs"]
) -> Float[Array, "outputs inputs"]:
    """Returns dy.T @ x in float32, the gradient of the weight in y = x @ weight.T."""
    return jnp.einsum("...o,...i->oi", dy, x, preferred_element_type=jnp.float32)
