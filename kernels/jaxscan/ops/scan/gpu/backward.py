"""The last launch of the backward pass: it recomputes each window's states, and backpropagates.

    dh[t] = dy[t] C[t] + exp(dt[t+1] A) dh[t+1]
    dB[t] = sum over channels of dh[t] delta_u[t], dC[t] = sum over channels of dy[t] h[t]
    ddelta_u[t] = dh[t] . B[t], dexponent[t] = dh[t] exp(dt[t] A) h[t-1]
    ddt[t] = ddelta_u[t] u[t] + dexponent[t] . A, dA = sum over t of dexponent[t] dt[t]

Thread layout: that of `tiling`. A thread visits its windows in reverse order, with one state's
window in registers at a time.

Memory layout: dh and the weight gradients stay in `SharedAccumulators` between windows. Each thread
writes its own partial sums of the weight gradients, which XLA adds up.
"""

import dataclasses
import math

from jaxtyping import Array, Float

from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    Index,
    Launch,
    Pointer,
    Vector,
    make_output_spec,
    run_unrolled_loop,
)
from jaxscan.backends.op import Residuals
from jaxscan.ops.scan.gpu.loaders import OperandLoader
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.thread import (
    Rows,
    ScanThread,
    Tile,
    TokenWindow,
    multiply_tiles,
    transpose_lists,
)
from jaxscan.ops.scan.gpu.tile_buffer import get_reduction_size
from jaxscan.ops.scan.gpu.tiling import MAX_THREAD_CHANNELS, WINDOW_LENGTH

_SECTOR_SIZE = 8  # The number of float32 values that one prefetch loads.
_STATE_UNROLL = 4
_VALUES_PER_CHANNEL = 2
_CHANNELS_PER_ACCESS = 2


@dataclasses.dataclass(frozen=True)
class SharedAccumulators:
    """A thread's private rows in shared memory, with two values for each of its channels.

    Row n holds dh and dA for state n, and row d_state holds the gradients of delta_bias and D.
    """

    thread: ScanThread

    @property
    def channel_pairs(self) -> list[range]:
        """The channels of each 16-byte access."""
        count = self.thread.tiling.thread_channels
        return [
            range(d, min(d + _CHANNELS_PER_ACCESS, count))
            for d in range(0, count, _CHANNELS_PER_ACCESS)
        ]

    def _get_pointer(self, row: Index, pair: range) -> Pointer:
        channel_stride = _VALUES_PER_CHANNEL * THREADS_PER_BLOCK
        thread_offset = self.thread.threads.thread_idx * (_VALUES_PER_CHANNEL * len(pair))
        start = self.thread.memory["smem_accumulators"] + thread_offset
        row_stride = self.thread.tiling.thread_channels * channel_stride
        return start + row * row_stride + pair.start * channel_stride

    def load(self, row: Index, *pairs: range) -> Rows:
        """Returns the first and the second values of `row`, for `pairs` or for all channels."""
        values = [
            value
            for pair in pairs or self.channel_pairs
            for value in self._get_pointer(row, pair).load(_VALUES_PER_CHANNEL * len(pair))
        ]
        return [values[::2], values[1::2]]

    def store(self, row: Index, first_and_second: Rows, *pairs: range) -> None:
        """Stores values in the form that `load` returns."""
        values = [value for channel in transpose_lists(first_and_second) for value in channel]
        width = _VALUES_PER_CHANNEL * _CHANNELS_PER_ACCESS
        for i, pair in enumerate(pairs or self.channel_pairs):
            self._get_pointer(row, pair).store(values[i * width : (i + 1) * width])


def _prefetch_residuals(thread: ScanThread, window: Index) -> None:
    """The block's residuals for `window` are contiguous, and each thread prefetches sectors."""
    thread_channels = thread.tiling.thread_channels
    start = thread.get_residual_pointer(window, 0)
    start += thread.threads.thread_idx * (_SECTOR_SIZE - thread_channels)
    for i in range(thread.tiling.sizes.d_state * thread_channels // _SECTOR_SIZE):
        (start + i * THREADS_PER_BLOCK * _SECTOR_SIZE).prefetch()


def _scan_window_backward(
    thread: ScanThread, loader: OperandLoader, window: Index, dt: Tile, delta_u: Tile, dy: Tile
) -> tuple[Tile, Tile]:
    """Returns ddelta_u, and log2(e) times the gradient of dt through the decays.

    This also updates dh and dA in shared memory, and leaves dB and dC in `loader.buffer`.
    """
    threads, thread_channels = thread.threads, thread.tiling.thread_channels
    accumulators = SharedAccumulators(thread)

    def backpropagate_state(n: Index, gradients: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        ddelta_u, ddt = gradients
        h = thread.get_residual_pointer(window, n).load(thread_channels)
        A_base2 = thread.load_channels(thread.table.get_A_row(n))
        B, C = loader.buffer.load("B", n), loader.buffer.load("C", n)
        # Adding to a constant zero emits no instruction.
        dB, dC = [-0.0] * WINDOW_LENGTH, [-0.0] * WINDOW_LENGTH
        for pair in accumulators.channel_pairs:
            dstate, dA = accumulators.load(n, pair)
            for i, d in enumerate(pair):
                decay = [threads.math.exp2(value * A_base2[d]) for value in dt[d]]
                decayed_h = []
                for t in range(WINDOW_LENGTH):
                    decayed_h.append(decay[t] * h[d])
                    h[d] = delta_u[d][t] * B[t] + decayed_h[t]
                    dC[t] = dC[t] + dy[d][t] * h[d]
                for t in reversed(range(WINDOW_LENGTH)):
                    dh = dy[d][t] * C[t] + dstate[i]
                    dB[t] = dB[t] + dh * delta_u[d][t]
                    ddelta_u[d][t] = ddelta_u[d][t] + dh * B[t]
                    dexponent = dh * decayed_h[t]
                    ddt[d][t] = ddt[d][t] + dexponent * A_base2[d]
                    dA[i] = dA[i] + dexponent * dt[d][t]
                    dstate[i] = decay[t] * dh
            accumulators.store(n, [dstate, dA], pair)
        loader.buffer.reduce_gradients(n, dB, dC)
        return ddelta_u, ddt

    def make_zero_tile() -> Tile:
        return transpose_lists(thread.make_zero_rows(WINDOW_LENGTH))

    unroll = _STATE_UNROLL if thread_channels < MAX_THREAD_CHANNELS else 1
    zeros = make_zero_tile(), make_zero_tile()
    return run_unrolled_loop(
        threads, thread.tiling.sizes.d_state, unroll, backpropagate_state, zeros
    )


def make_backward_launch(
    scan: TiledScan,
    residuals: Residuals,
    dy: Float[Array, "b l g d"],
    start_states: Float[Array, "chunks n channels"],
) -> Launch:
    """Returns a launch with the outputs "du" and "partial_sums", the weight table's gradient.

    An unfused scan also has "ddelta", and each channel block's partial sums of "dB" and "dC".
    `start_states` holds the gradient of the state at the end of each chunk.
    """
    tiling, d_state = scan.tiling, scan.tiling.sizes.d_state

    def scan_chunk(thread: ScanThread, loader: OperandLoader) -> None:
        accumulators = SharedAccumulators(thread)

        def scan_window(i: Vector, dweights: Rows) -> Rows:
            window = tiling.windows_per_chunk - 1 - i
            tokens = TokenWindow(thread, window)
            _prefetch_residuals(thread, window)
            dy = tokens.load("dy")
            u, delta = loader.load_window(tokens, ("B", "C"), will_reload=True)
            dt = scan.compute_dt(tokens, delta)
            delta_u = multiply_tiles(u, dt)
            ddelta_u, ddt = _scan_window_backward(thread, loader, window, dt, delta_u, dy)
            if tiling.fused or tiling.thread_channels == MAX_THREAD_CHANNELS:
                u, delta = loader.reload_window(tokens)  # Keeping them would spill registers.
            du = multiply_tiles(ddelta_u, dt)
            dbias, dD = accumulators.load(d_state)
            for d, D in enumerate(thread.load_channels(thread.table.D_row)):
                for t in range(WINDOW_LENGTH):
                    du[d][t] = du[d][t] + D * dy[d][t]
                    ddt[d][t] = ddelta_u[d][t] * u[d][t] + ddt[d][t] * math.log(2)
                    dD[d] = dD[d] + dy[d][t] * u[d][t]
            ddelta = scan.backpropagate_dt(tokens, delta, dt, ddt)
            dbias = [sum(values, total) for values, total in zip(ddelta, dbias, strict=True)]
            accumulators.store(d_state, [dbias, dD])
            return loader.store_gradients(tokens, du, ddelta, dweights)

        (zeros,) = thread.make_zero_rows(1)
        for row, values in enumerate([*thread.load_start_state(), zeros]):
            accumulators.store(row, [values, zeros])
        dweights = thread.make_zero_rows(tiling.features_per_thread)
        dweights = thread.threads.fori_loop(tiling.windows_per_chunk, scan_window, dweights)
        dA = [accumulators.load(n)[1] for n in range(d_state)]
        rows = [*dA, *accumulators.load(d_state), *dweights]
        for row, values in enumerate(rows):
            thread.get_per_thread_pointer("partial_sums", row, len(rows)).store(values)

    outputs = {
        "du": make_output_spec(dy.shape, scan.inputs["u"].dtype),
        "partial_sums": make_output_spec(tiling.partial_sums_shape),
    }
    if not tiling.fused:
        outputs["ddelta"] = make_output_spec(dy.shape, scan.inputs["delta"].dtype)
        dB_shape = (tiling.channel_block_count, *dy.shape[:3], d_state)
        outputs["dB"] = outputs["dC"] = make_output_spec(dB_shape)
    accumulator_row_size = _VALUES_PER_CHANNEL * tiling.thread_channels * THREADS_PER_BLOCK
    smem_sizes = {
        "smem_accumulators": (d_state + 1) * accumulator_row_size,
        "smem_reduction": get_reduction_size(tiling),
    }
    inputs = {"residuals": residuals, "dy": dy, "start_states": start_states}
    return scan.make_launch("backward", scan_chunk, inputs, outputs, smem_sizes)
