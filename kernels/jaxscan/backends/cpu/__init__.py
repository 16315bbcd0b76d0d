"""Vectorised, threaded machine code, compiled by numba and called through XLA's FFI."""
