"""Prints one value of a layer norm, and whether numba was imported.

The optional argument names a way to make the CPU backend unavailable first.
"""

import ctypes
import sys

import numpy as np

import jaxscan
from jaxscan.backends import unstable


def insert_field(struct):
    first_field, *other_fields = struct._fields_
    fields = [first_field, ("inserted", ctypes.c_int64 * 40), *other_fields]
    return unstable._define_struct(struct.__name__, **dict(fields))


def replace_frame_fields(**fields):
    frame = unstable._define_struct("CallFrame", **dict(unstable.CallFrame._fields_) | fields)
    unstable.Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(frame))


def main():
    match sys.argv[1:]:
        case ["missing numba"]:
            sys.modules["numba"] = None
        case ["unsupported version"]:
            unstable.FFI_VERSION = (7, 0)
        case ["resized CallFrame"]:
            replace_frame_fields(args=insert_field(unstable.Args))
        case ["resized Api"]:
            replace_frame_fields(api=ctypes.POINTER(insert_field(unstable.Api)))
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    y = jaxscan.layer_norm(x, np.ones(16, np.float32), np.zeros(16, np.float32))
    print(f"{np.asarray(y)[1, -1]:.3f}", bool(sys.modules.get("numba")))


if __name__ == "__main__":
    main()
