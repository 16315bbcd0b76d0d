"""The GPU kernels of `norm_linear`.

    y[i] = layer_norm(x) @ weights[i].T

The kernels loop over blocks of 16 output channels, and each weight is zero-padded to whole blocks.
The thread and memory layouts are those of `WarpTile`.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array

from jaxscan.backends.gpu.tensor_cores import BLOCK_COLUMNS, Fragment, WarpTile
from jaxscan.backends.gpu.threads import Index, run_unrolled_loop
from jaxscan.backends.op import Residuals
from jaxscan.ops.arguments import round_up
from jaxscan.ops.chains.definition import apply_norm_linear
from jaxscan.ops.chains.gpu.common import (
    GpuChain,
    TileNorm,
    compute_weight_gradient,
    get_norm_entries,
    run_tiles,
)
from jaxscan.ops.chains.operands import NormLinearOperands, Projections

_FORWARD_UNROLL = 4
_BACKWARD_UNROLL = 8


def _pad_to_blocks(x: Array, axis: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % BLOCK_COLUMNS)
    return jnp.pad(x, widths)


@dataclasses.dataclass(frozen=True)
class GpuNormLinear(GpuChain[NormLinearOperands]):
    """Both passes of `norm_linear`."""

    definition = apply_norm_linear

    def get_input(self, operands: NormLinearOperands) -> Array:
        return operands.x

    def get_widths(self, operands: NormLinearOperands) -> tuple[list[int], list[int]]:
        output_count = sum(round_up(len(weight), BLOCK_COLUMNS) for weight in operands.weights)
        return [operands.x.shape[-1]], [output_count]

    def forward(
        self, operands: NormLinearOperands, save_residuals: bool
    ) -> tuple[Projections, None]:
        weights = {f"y{i}": _pad_to_blocks(weight, 0) for i, weight in enumerate(operands.weights)}

        def process_tile(tile: WarpTile) -> None:
            x = tile.load("x", operands.x.shape[-1])
            normed = tile.round(
                TileNorm(tile, "norm", x, operands.options.epsilon).compute_output()
            )

            def project_block(name: str, block: Index, _: None) -> None:
                y = tile.matmul(normed, name, output_block=block)
                tile.store_block(name, len(weights[name]), block, y)

            for name, weight in weights.items():
                project = functools.partial(project_block, name)
                block_count = len(weight) // BLOCK_COLUMNS
                run_unrolled_loop(tile.threads, block_count, _FORWARD_UNROLL, project, None)

        results = run_tiles(
            "norm_linear_forward",
            process_tile,
            operands.options,
            get_norm_entries("norm", operands.norm) | weights,
            {"x": operands.x},
            {
                name: (len(weight), operands.options.output_dtype)
                for name, weight in weights.items()
            },
        )
        outputs = (
            results[f"y{i}"][..., : len(weight)] for i, weight in enumerate(operands.weights)
        )
        return Projections(
            operands.x if operands.options.has_residual else None, tuple(outputs)
        ), None

    def backward(
        self, operands: NormLinearOperands, residuals: Residuals | None, cotangent: Projections
    ) -> NormLinearOperands:
        channels = operands.x.shape[-1]
        dys = {f"dy{i}": _pad_to_blocks(dy, -1) for i, dy in enumerate(cotangent.outputs)}
        weights = {
            name: _pad_to_blocks(weight, 0).T
            for name, weight in zip(dys, operands.weights, strict=True)
        }
        inputs = {"x": operands.x} | dys
        if cotangent.residual is not None:
            inputs["dresidual"] = cotangent.residual

        def process_tile(tile: WarpTile) -> None:
            def add_block(name: str, block: Index, dnormed: Fragment) -> Fragment:
                dy = tile.load_block(name, dys[name].shape[-1], block)
                return tile.matmul(dy, name, dnormed, input_block=block)

            x, dnormed = tile.load("x", channels), tile.make_zeros(channels)
            for name, dy in dys.items():
                block_count = dy.shape[-1] // BLOCK_COLUMNS
                add = functools.partial(add_block, name)
                dnormed = run_unrolled_loop(
                    tile.threads, block_count, _BACKWARD_UNROLL, add, dnormed
                )
            norm = TileNorm(tile, "norm", x, operands.options.epsilon)
            tile.store("normed", tile.round(norm.compute_output()))
            load_dresidual = functools.partial(tile.load, "dresidual", channels)
            dx = norm.backpropagate(dnormed, load_dresidual if "dresidual" in inputs else None)
            tile.store("dx", dx)

        results = run_tiles(
            "norm_linear_backward",
            process_tile,
            operands.options,
            get_norm_entries("norm", operands.norm) | weights,
            inputs,
            {"dx": (channels, operands.x.dtype), "normed": (channels, operands.options.dtype)},
            differentiated_norms=("norm",),
        )
        dweights = (compute_weight_gradient(results["normed"], dy) for dy in cotangent.outputs)
        return NormLinearOperands(results["dx"], results["norm"], tuple(dweights), operands.options)
