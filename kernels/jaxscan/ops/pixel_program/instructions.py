"""The instruction set that `compiler` emits and `cpu_code` executes."""

import enum
from typing import NamedTuple

STRIP_PIXELS = 48
"""The number of pixels that an instruction processes: a multiple of 16 lanes and of 6 tile rows."""


class Opcode(enum.IntEnum):
    """An operation on strips of pixels in the workspace."""

    LOAD = enum.auto()
    IM2COL = enum.auto()
    """Loads the 3x3 neighbourhood of each pixel as one row."""
    PACK_BFLOAT16 = enum.auto()
    MATMUL = enum.auto()
    MATMUL_BFLOAT16 = enum.auto()
    NORM = enum.auto()
    GATE = enum.auto()
    ADD_BIAS = enum.auto()
    ADD = enum.auto()
    MULTIPLY = enum.auto()
    STORE = enum.auto()


class Instruction(NamedTuple):
    """An instruction in static single assignment form, before workspace allocation."""

    opcode: Opcode
    width: int
    """The number of float32 slots per pixel in its result."""
    first_source: int = -1
    second_source: int = -1
    """The indices of the instructions whose results it reads, or -1."""
    immediate: int = 0
    """The index of the input that it loads, or the offset of its weights."""
    depth: int = 0
    """The number of float32 slots per pixel in its first source, for a matmul or a store."""


# The columns of the instruction table. The target and the sources are offsets in the workspace.
OPCODE, TARGET, FIRST_SOURCE, SECOND_SOURCE, WIDTH, DEPTH, IMMEDIATE = range(7)
