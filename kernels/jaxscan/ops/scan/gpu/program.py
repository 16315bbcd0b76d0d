"""The setup and the computation of dt that the summary, forward and backward launches share."""

import dataclasses
import math
from collections.abc import Callable

import jax
from jaxtyping import Array

from jaxscan.backends.gpu.activations import LOG2_E, compute_softplus
from jaxscan.backends.gpu.threads import Launch, Pointers, Threads
from jaxscan.ops.scan.gpu.loaders import FusedProjectionLoader, GlobalOperandLoader, OperandLoader
from jaxscan.ops.scan.gpu.thread import ScanThread, Tile, TokenWindow
from jaxscan.ops.scan.gpu.tile_buffer import SharedTileBuffer, get_buffer_size
from jaxscan.ops.scan.gpu.tiling import Tiling
from jaxscan.ops.scan.gpu.weight_table import get_table_size


@dataclasses.dataclass(frozen=True)
class TiledScan:
    """A scan's tiling, and the inputs that all of its launches read."""

    tiling: Tiling
    inputs: dict[str, Array]
    """Has "tables" and "u"; "delta", "B" and "C" unless fused; and "order" for multiple heads."""
    delta_softplus: bool

    def make_launch(
        self,
        name: str,
        body: Callable[[ScanThread, OperandLoader], None],
        extra_inputs: dict[str, Array],
        outputs: dict[str, jax.ShapeDtypeStruct],
        extra_smem_sizes: dict[str, int] | None = None,
    ) -> Launch:
        """Returns a launch that runs `body` in every thread. Its kernel's name ends in `name`."""
        tiling = self.tiling
        is_input_shared = self.inputs["u"].shape[2] == 1
        loader_type = FusedProjectionLoader if tiling.fused else GlobalOperandLoader

        def program(threads: Threads, memory: Pointers) -> None:
            thread = ScanThread(tiling, threads, memory)
            body(thread, loader_type(thread, SharedTileBuffer(thread), is_input_shared))

        program.__name__ = f"{'multi_head' if tiling.fused else 'selective'}_scan_{name}"
        smem_sizes = {"smem_table": get_table_size(tiling), "smem_tiles": get_buffer_size(tiling)}
        smem_sizes |= extra_smem_sizes or {}
        return Launch(program, tiling.block_count, self.inputs | extra_inputs, outputs, smem_sizes)

    def compute_dt(self, tokens: TokenWindow, delta: Tile) -> Tile:
        """Returns dt for the tile `delta`. It is zero for tokens past the end of a sample."""
        biased = self._add_bias(tokens, delta)
        if not self.delta_softplus:
            return biased
        return [[compute_softplus(tokens.thread.threads, x) for x in window] for window in biased]

    def backpropagate_dt(self, tokens: TokenWindow, delta: Tile, dt: Tile, ddt: Tile) -> Tile:
        """Returns the gradient of `delta`, given `dt` and its gradient `ddt`."""
        if not self.delta_softplus:
            # Otherwise the last state's gradient would reach delta_bias through the padding.
            return _fill_out_of_bounds(tokens, ddt, 0.0)
        exp2 = tokens.thread.threads.math.exp2
        # The derivative of y = softplus(x) is exp(x - y).
        return [
            [dy * exp2((x - y) * LOG2_E) for x, y, dy in zip(*windows, strict=True)]
            for windows in zip(self._add_bias(tokens, delta), dt, ddt, strict=True)
        ]

    def _add_bias(self, tokens: TokenWindow, delta: Tile) -> Tile:
        """Tokens past the end of a sample get the value for which dt is zero."""
        biases = tokens.thread.load_channels(tokens.thread.table.delta_bias_row)
        biased = [[x + bias for x in window] for window, bias in zip(delta, biases, strict=True)]
        return _fill_out_of_bounds(tokens, biased, -math.inf if self.delta_softplus else 0.0)


def _fill_out_of_bounds(tokens: TokenWindow, tile: Tile, fill_value: float) -> Tile:
    where = tokens.thread.threads.math.where
    return [
        [
            x if mask is None else where(mask, x, fill_value)
            for x, mask in zip(window, tokens.in_bounds, strict=True)
        ]
        for window in tile
    ]
