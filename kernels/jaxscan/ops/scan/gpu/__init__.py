"""The scan's GPU kernels.

    dt[t] = softplus(delta[t] + delta_bias), delta_u[t] = dt[t] u[t]
    h[t] = exp(dt[t] A) h[t-1] + delta_u[t] B[t]
    y[t] = C[t] . h[t] + D u[t]

The sequence is split into chunks, so that even one sample occupies the whole GPU, and a thread
scans a few channels of one chunk; `tiling` describes the layout. Each pass has three launches:
`summary` scans every chunk from a zero state, `carry` combines the results into each chunk's start
state, and `forward` or `backward` scans every chunk again from that state. Every sum has a fixed
order and there are no atomics, so the results are deterministic.
"""
