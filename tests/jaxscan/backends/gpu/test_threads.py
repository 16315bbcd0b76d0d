"""Tests of the pointer arithmetic of thread programs."""

from jaxscan.backends.gpu.threads import Pointer


def test_pointer_moves_large_constant_offset_into_variable():
    offset = (Pointer(None) + 5 + 2**30 + 3).offset
    assert (offset.variable, offset.constant) == (2**30 + 5, 3)
