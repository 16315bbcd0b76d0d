"""The scan's CPU kernels. `kernels` and `composition` are the JAX side; the rest import numba."""
