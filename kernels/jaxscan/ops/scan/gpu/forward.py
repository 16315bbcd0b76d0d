"""The last launch of the forward pass: it scans every chunk from its start state, and writes y.

    h[t] = exp(dt[t] A) h[t-1] + delta_u[t] B[t]
    y[t] = C[t] . h[t] + D u[t]

Thread layout: that of `tiling`. A thread keeps h in registers.
Memory layout: y is (b, l, g, d). The residuals have `Tiling.residual_shape`, so that a warp's
stores are contiguous.
"""

from jaxtyping import Array, Float

from jaxscan.backends.gpu.threads import Index, Launch, make_output_spec
from jaxscan.ops.scan.gpu.loaders import OperandLoader
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.thread import Rows, ScanThread, TokenWindow, multiply_tiles
from jaxscan.ops.scan.gpu.tiling import WINDOW_LENGTH


def make_forward_launch(
    scan: TiledScan, start_states: Float[Array, "chunks n channels"], save_residuals: bool
) -> Launch:
    """Returns a launch with the output "y", and "residuals" if `save_residuals`."""
    tiling = scan.tiling

    def scan_chunk(thread: ScanThread, loader: OperandLoader) -> None:
        load_A = thread.make_A_loader()

        def scan_window(window: Index, state: Rows) -> Rows:
            tokens = TokenWindow(thread, window)
            u, delta = loader.load_window(tokens, ("B", "C"))
            dt = scan.compute_dt(tokens, delta)
            delta_u = multiply_tiles(u, dt)
            D = thread.load_channels(thread.table.D_row)
            y = multiply_tiles(u, [[value] * WINDOW_LENGTH for value in D])
            for n, h in enumerate(state):
                B, C = loader.buffer.load("B", n), loader.buffer.load("C", n)
                if save_residuals:
                    thread.get_residual_pointer(window, n).store(h)
                for d, A_base2 in enumerate(load_A(n)):
                    for t in range(WINDOW_LENGTH):
                        decay = thread.threads.math.exp2(dt[d][t] * A_base2)
                        h[d] = decay * h[d] + delta_u[d][t] * B[t]
                        y[d][t] = y[d][t] + h[d] * C[t]
            tokens.store("y", y)
            return state

        thread.threads.fori_loop(tiling.windows_per_chunk, scan_window, thread.load_start_state())

    outputs = {"y": make_output_spec(tiling.sizes[:4], scan.inputs["u"].dtype)}
    if save_residuals:
        outputs["residuals"] = make_output_spec(tiling.residual_shape)
    return scan.make_launch("forward", scan_chunk, {"start_states": start_states}, outputs)
