"""The GPU kernels of `gated_linear`.

    mixer_input = x + (norm(y) * SiLU(gate)) @ weight.T
    first, second = split(mixer.norm(mixer_input) @ in_weight.T)
    result = mixer_input + (first * second) @ out_weight.T

The mixer is a loop over blocks of its hidden channels, which are never all in registers. The
thread and memory layouts are those of `WarpTile`.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxscan.backends.gpu.activations import apply_gate, backpropagate_gate
from jaxscan.backends.gpu.rows import multiply_values
from jaxscan.backends.gpu.tensor_cores import BLOCK_COLUMNS, Fragment, WarpTile, map_rows
from jaxscan.backends.gpu.threads import Index, run_unrolled_loop
from jaxscan.backends.op import Residuals
from jaxscan.ops.chains.definition import apply_gated_linear
from jaxscan.ops.chains.gpu.common import (
    GpuChain,
    TileNorm,
    compute_weight_gradient,
    get_norm_entries,
    run_tiles,
)
from jaxscan.ops.chains.operands import ChannelMixer, GatedLinearOperands, NormLinear

_HIDDEN_BLOCKS_PER_ITERATION = 2


def _get_result_dtype(operands: GatedLinearOperands) -> Any:
    return operands.options.dtype if operands.x is None else operands.x.dtype


def _get_mixer_entries(mixer: ChannelMixer) -> dict[str, Any]:
    return get_norm_entries("mixer_norm", mixer.norm) | {"mixer_in": mixer.in_weight}


def _project_hidden_block(
    tile: WarpTile, normed: Fragment, block: Index, block_count: int
) -> tuple[Fragment, Fragment]:
    first = tile.matmul(normed, "mixer_in", output_block=block)
    return first, tile.matmul(normed, "mixer_in", output_block=block + block_count)


def _apply_mixer(tile: WarpTile, x: Fragment, mixer: ChannelMixer, epsilon: float) -> Fragment:
    normed = tile.round(TileNorm(tile, "mixer_norm", x, epsilon).compute_output())
    block_count = mixer.out_weight.shape[1] // BLOCK_COLUMNS

    def add_block(block: Index, result: Fragment) -> Fragment:
        product = map_rows(
            multiply_values, *_project_hidden_block(tile, normed, block, block_count)
        )
        return tile.matmul(product, "mixer_out", result, input_block=block)

    return run_unrolled_loop(tile.threads, block_count, _HIDDEN_BLOCKS_PER_ITERATION, add_block, x)


def _backpropagate_mixer(tile: WarpTile, mixer: ChannelMixer, epsilon: float) -> Fragment:
    """Returns the gradient of the mixer's input, and stores the weight gradients' operands."""
    channels, hidden = mixer.out_weight.shape
    block_count = hidden // BLOCK_COLUMNS

    def load_norm() -> TileNorm:
        return TileNorm(tile, "mixer_norm", tile.load("mixer_input", channels), epsilon)

    load_dresult = functools.partial(tile.load, "dresult", channels)
    normed, dresult = tile.round(load_norm().compute_output()), tile.round(load_dresult())
    tile.store_operand("mixer_normed", normed)
    tile.store_operand("rounded_dresult", dresult)

    def add_block(block: Index, dnormed: Fragment) -> Fragment:
        first, second = _project_hidden_block(tile, normed, block, block_count)
        product = tile.round(map_rows(multiply_values, first, second))
        tile.store_block("product", hidden, block, product)
        dproduct = tile.matmul(dresult, "mixer_out.T", output_block=block)
        for index, other in (block, second), (block + block_count, first):
            dhidden = tile.round(map_rows(multiply_values, dproduct, other))
            tile.store_block("dhidden", 2 * hidden, index, dhidden)
            dnormed = tile.matmul(dhidden, "mixer_in.T", dnormed, input_block=index)
        return dnormed

    dnormed = run_unrolled_loop(tile.threads, block_count, 1, add_block, tile.make_zeros(channels))
    # Loading these again from the cache costs less than holding them through the loop.
    return load_norm().backpropagate(dnormed, load_dresult)


@dataclasses.dataclass(frozen=True)
class GpuGatedLinear(GpuChain[GatedLinearOperands]):
    """Both passes of `gated_linear`, for a gate that is an array or None."""

    definition = apply_gated_linear

    def get_input(self, operands: GatedLinearOperands) -> Array:
        return operands.y

    def get_widths(self, operands: GatedLinearOperands) -> tuple[list[int], list[int]]:
        hidden_widths = [len(operands.mixer.in_weight) // 2] if operands.mixer else []
        return list(operands.weight.shape), hidden_widths

    def get_unsupported_reason(self, operands: GatedLinearOperands) -> str | None:
        if isinstance(operands.gate, NormLinear) != self.forward_only:
            expected = "a NormLinear" if self.forward_only else "an array or None"
            return f"gate must be {expected}, got {type(operands.gate).__name__}"
        if operands.mixer and (
            operands.mixer.in_bias is not None or operands.mixer.out_bias is not None
        ):
            return "mixer.in_bias and mixer.out_bias must be None, got an array"
        return super().get_unsupported_reason(operands)

    def get_residual_size(self, operands: GatedLinearOperands) -> int:
        return (
            operands.x.size
            if operands.x is not None and operands.mixer and not self.forward_only
            else 0
        )

    def forward(
        self, operands: GatedLinearOperands, save_residuals: bool
    ) -> tuple[Array, Residuals | None]:
        channels, inner = operands.weight.shape
        epsilon = operands.options.epsilon
        weights = get_norm_entries("norm", operands.norm) | {"weight": operands.weight}
        inputs = {"y": operands.y}
        outputs = {"result": (channels, _get_result_dtype(operands))}
        if operands.x is not None:
            inputs["x"] = operands.x
        if isinstance(operands.gate, NormLinear):
            weights |= get_norm_entries("gate_norm", operands.gate.norm) | {
                "gate": operands.gate.weight
            }
        elif operands.gate is not None:
            inputs["gate"] = operands.gate
        if operands.mixer:
            weights |= _get_mixer_entries(operands.mixer) | {"mixer_out": operands.mixer.out_weight}
        if save_residuals and self.get_residual_size(operands):
            outputs["mixer_input"] = channels, jnp.float32

        def process_tile(tile: WarpTile) -> None:
            gate = tile.load("gate", inner) if "gate" in inputs else None
            if isinstance(operands.gate, NormLinear):
                norm = TileNorm(tile, "gate_norm", tile.load("x", channels), epsilon)
                gate = tile.matmul(norm.compute_output(), "gate")
            gated = TileNorm(tile, "norm", tile.load("y", inner), epsilon).compute_output()
            if gate:
                gated = map_rows(functools.partial(apply_gate, tile.threads), gated, gate)
            result = tile.matmul(
                gated, "weight", tile.load("x", channels) if "x" in inputs else None
            )
            if "mixer_input" in outputs:
                tile.store("mixer_input", result)
            tile.store(
                "result",
                _apply_mixer(tile, result, operands.mixer, epsilon) if operands.mixer else result,
            )

        # In inference x is updated in place. Otherwise a loop over blocks would copy it.
        is_kernel_dtype = operands.x is not None and operands.x.dtype in (jnp.float32, jnp.bfloat16)
        overwritten = "x" if self.forward_only and is_kernel_dtype else None
        results = run_tiles(
            "gated_linear_forward",
            process_tile,
            operands.options,
            weights,
            inputs,
            outputs,
            (),
            overwritten,
        )
        residuals = results["mixer_input"].ravel() if "mixer_input" in outputs else None
        return results["result"], residuals

    def backward(
        self, operands: GatedLinearOperands, residuals: Residuals | None, dresult: Array
    ) -> GatedLinearOperands:
        channels, inner = operands.weight.shape
        dtype = operands.options.dtype
        weights = get_norm_entries("norm", operands.norm) | {"weight.T": operands.weight.T}
        inputs = {"y": operands.y, "dresult": dresult}
        outputs = {"dy": (inner, operands.y.dtype), "gated": (inner, dtype)}
        if operands.gate is not None:
            inputs["gate"] = operands.gate
            outputs["dgate"] = inner, operands.gate.dtype
        if operands.mixer:
            assert residuals is not None
            hidden = operands.mixer.out_weight.shape[1]
            inputs["mixer_input"] = residuals.reshape(dresult.shape)
            weights |= _get_mixer_entries(operands.mixer)
            weights |= {
                "mixer_in.T": operands.mixer.in_weight.T,
                "mixer_out.T": operands.mixer.out_weight.T,
            }
            outputs |= {"dx": (channels, dresult.dtype), "mixer_normed": (channels, dtype)}
            outputs |= {"product": (hidden, dtype), "dhidden": (2 * hidden, dtype)}
        # XLA rounds a float32 operand to tf32 itself, but bfloat16 needs a rounded copy.
        if dresult.dtype != dtype:
            outputs["dbranch"] = channels, dtype
            if operands.mixer:
                outputs["rounded_dresult"] = channels, dtype

        def process_tile(tile: WarpTile) -> None:
            if operands.mixer:
                dbranch = _backpropagate_mixer(tile, operands.mixer, operands.options.epsilon)
                tile.store("dx", dbranch)
            else:
                dbranch = tile.load("dresult", channels)
            tile.store_operand("dbranch", dbranch)
            dnormed = tile.matmul(dbranch, "weight.T")
            norm = TileNorm(tile, "norm", tile.load("y", inner), operands.options.epsilon)
            gated = norm.compute_output()
            if operands.gate is not None:
                backpropagate = functools.partial(backpropagate_gate, tile.threads)
                rows = map(backpropagate, gated, tile.load("gate", inner), dnormed)
                gated, dnormed, dgate = map(list, zip(*rows, strict=True))
                tile.store("dgate", dgate)
            tile.store("gated", tile.round(gated))
            tile.store("dy", norm.backpropagate(dnormed, None))

        norms = ("norm", "mixer_norm") if operands.mixer else ("norm",)
        results = run_tiles(
            "gated_linear_backward", process_tile, operands.options, weights, inputs, outputs, norms
        )
        dx, dmixer = results.get("dx", dresult), None
        if operands.mixer:
            dmixer = ChannelMixer(
                results["mixer_norm"],
                compute_weight_gradient(results["mixer_normed"], results["dhidden"]),
                compute_weight_gradient(
                    results["product"], results.get("rounded_dresult", dresult)
                ),
            )
        return GatedLinearOperands(
            results["dy"],
            results["norm"],
            compute_weight_gradient(results["gated"], results.get("dbranch", dx)),
            None if operands.x is None else dx,
            results.get("dgate"),
            dmixer,
            operands.options,
        )


@dataclasses.dataclass(frozen=True)
class GpuGatedLinearInference(GpuGatedLinear):
    """Computes the gate from x, so that it is never written to memory."""

    forward_only = True
