"""The first launch of each pass: it scans every chunk from a zero state.

    forward:  h = exp(dt[t] A) h + delta_u[t] B[t], for increasing t
    backward: h = exp(dt[t] A) (h + dy[t] C[t]), for decreasing t

A chunk then maps a start state h0 to exp(sum(dt) A) h0 + h.

Thread layout: that of `tiling`.
Memory layout: the output "end_states" has d_state rows of h for each chunk, then one of sum(dt).
"""

from jaxtyping import Array, Float

from jaxscan.backends.gpu.threads import Launch, Vector, make_output_spec
from jaxscan.ops.scan.gpu.loaders import OperandLoader
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.thread import Rows, ScanThread, TokenWindow, multiply_tiles
from jaxscan.ops.scan.gpu.tiling import WINDOW_LENGTH


def make_summary_launch(scan: TiledScan, dy: Float[Array, "b l g d"] | None = None) -> Launch:
    """Returns the launch for the forward pass or, if `dy` is given, for the backward pass."""
    tiling, d_state = scan.tiling, scan.tiling.sizes.d_state
    reverse = dy is not None
    matrix = "C" if reverse else "B"
    token_order = range(WINDOW_LENGTH)[::-1] if reverse else range(WINDOW_LENGTH)

    def scan_chunk(thread: ScanThread, loader: OperandLoader) -> None:
        load_A = thread.make_A_loader()

        def scan_window(i: Vector, rows: Rows) -> Rows:
            *state, dt_sums = rows
            tokens = TokenWindow(thread, tiling.windows_per_chunk - 1 - i if reverse else i)
            dy_tile = tokens.load("dy") if reverse else None
            u, delta = loader.load_window(tokens, (matrix,))
            dt = scan.compute_dt(tokens, delta)
            inputs = dy_tile or multiply_tiles(u, dt)
            for n, h in enumerate(state):
                coefficients = loader.buffer.load(matrix, n)
                for d, A_base2 in enumerate(load_A(n)):
                    for t in token_order:
                        decay = thread.threads.math.exp2(dt[d][t] * A_base2)
                        update = inputs[d][t] * coefficients[t]
                        h[d] = decay * (h[d] + update) if reverse else decay * h[d] + update
            dt_sums = [sum(window, total) for window, total in zip(dt, dt_sums, strict=True)]
            return [*state, dt_sums]

        zeros = thread.make_zero_rows(d_state + 1)
        rows = thread.threads.fori_loop(tiling.windows_per_chunk, scan_window, zeros)
        pointers = thread.get_chunk_state_pointers("end_states", extra_rows=1)
        for pointer, row in zip(pointers, rows, strict=True):
            pointer.store(row, thread.chunk_mask)

    outputs = {"end_states": make_output_spec(tiling.get_chunk_state_shape(extra_rows=1))}
    return scan.make_launch("summary", scan_chunk, {} if dy is None else {"dy": dy}, outputs)
