"""Translates a thread program to PTX.

Each arithmetic operator appends one instruction in static single assignment form. The translation
eliminates common subexpressions, hoists loop-invariant index arithmetic and contracts
multiply-adds. Register allocation, scheduling and dead code elimination are left to `ptxas`. Every
instruction exists on sm_80 and later.
"""

import collections
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan.backends.gpu.threads import (
    WARP_SIZE,
    AffineIndex,
    Launch,
    Mask,
    MatmulDtype,
    Pointer,
    Vector,
)

type RegisterType = Literal["f32", "s32", "s64", "b16", "pred"]
type Operand = Register | int | float

# Storage types, and name prefixes unlike those that LLVM declares around the inline assembly.
_REGISTER_FILES = {
    "f32": ("b32", "%vf"),
    "s32": ("b32", "%vi"),
    "s64": ("b64", "%vl"),
    "b16": ("b16", "%vh"),
    "pred": ("pred", "%vp"),
}
_INDEX_OPCODES = ("add", "sub", "mul", "mad", "div", "shr", "and", "mov")
_FULL_WARP_MASK = -1
_WORD_BYTES = 4
_BFLOAT16_BITS = 16
_MMA_OPCODES = {
    "bfloat16": "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
    "tf32": "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
}


@dataclasses.dataclass(eq=False, slots=True)
class Register:
    """One value per thread. It implements the operators that thread programs use on a Vector."""

    emitter: "Emitter"
    type: RegisterType
    name: str
    factors: tuple[Operand, Operand] | None = None
    """Set for a float32 product, which an addition contracts to `fma`."""
    depth: int = 0
    """The number of loops around its definition."""
    terms: "tuple[tuple[Register, int], ...]" = ()
    """Set for an integer that is a sum of other registers, each times a constant."""

    def get_terms(self) -> "tuple[tuple[Register, int], ...]":
        """Returns the register as a sum of (register, constant factor) terms."""
        return self.terms or ((self, 1),)

    def get_local_factors(self) -> tuple[Operand, Operand] | None:
        """Returns `factors` if the product is defined in the current loop, and otherwise None.

        Contracting a product from outside the loop would keep both of its factors live.
        """
        return self.factors if self.depth == self.emitter.depth else None

    def _emit_arithmetic(self, opcode: str, *operands: Operand) -> "Register":
        return self.emitter.emit_expression(f"{opcode}.{self.type}", self.type, *operands)

    def _emit_comparison(self, relation: str, other: Operand) -> "Register":
        return self.emitter.emit_expression(f"setp.{relation}.{self.type}", "pred", self, other)

    def __add__(self, other: Operand) -> "Register":
        if not isinstance(other, Register):
            if isinstance(other, AffineIndex):
                return NotImplemented
            if other == 0:
                return self
        elif self.type == "s32":
            total = self._emit_arithmetic("add", self, other)
            total.terms = self.get_terms() + other.get_terms()
            return total
        for product, addend in (self, other), (other, self):
            if isinstance(product, Register) and (factors := product.get_local_factors()):
                return self._emit_arithmetic("fma.rn", *factors, addend)
        return self._emit_arithmetic("add", self, other)

    def __mul__(self, other: Operand) -> "Register":
        if not isinstance(other, Register) and other == 1:
            return self
        if self.type == "s32":
            product = self._emit_arithmetic("mul.lo", self, other)
            if isinstance(other, int):
                product.terms = tuple((term, k * other) for term, k in self.get_terms())
            return product
        product = self._emit_arithmetic("mul", self, other)
        product.factors = self, other
        return product

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> "Register":
        return self._emit_arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> "Register":
        return self._emit_arithmetic("sub", other, self)

    def __neg__(self) -> "Register":
        return self._emit_arithmetic("neg", self)

    def __rtruediv__(self, other: Operand) -> "Register":
        return self._emit_arithmetic("rcp.approx.ftz", self) * other

    def __lt__(self, other: Operand) -> "Register":
        return self._emit_comparison("lt", other)

    def __gt__(self, other: Operand) -> "Register":
        return self._emit_comparison("gt", other)

    def __ge__(self, other: Operand) -> "Register":
        return self._emit_comparison("ge", other)

    def __and__(self, other: Operand) -> "Register":
        opcode = "and.pred" if self.type == "pred" else "and.b32"
        return self.emitter.emit_expression(opcode, self.type, self, other)


class _Math:
    """The NumPy functions that thread programs call, on registers."""

    @staticmethod
    def exp2(x: Register) -> Register:
        return x.emitter.emit_expression("ex2.approx.ftz.f32", "f32", x)

    @staticmethod
    def sqrt(x: Register) -> Register:
        return x.emitter.emit_expression("sqrt.approx.ftz.f32", "f32", x)

    @staticmethod
    def abs(x: Register) -> Register:
        return x.emitter.emit_expression("abs.f32", "f32", x)

    @staticmethod
    def maximum(x: Register, y: Operand) -> Register:
        return x.emitter.emit_expression(
            "max.NaN.f32" if x.type == "f32" else "max.s32", x.type, x, y
        )

    @staticmethod
    def minimum(x: Register, y: Operand) -> Register:
        return x.emitter.emit_expression(
            "min.NaN.f32" if x.type == "f32" else "min.s32", x.type, x, y
        )

    @staticmethod
    def where(condition: Register, x: Register, y: Operand) -> Register:
        return x.emitter.emit_expression(f"selp.{x.type}", x.type, x, y, condition)


def _format_operand(operand: Operand, is_float: bool) -> str:
    if isinstance(operand, Register):
        return operand.name
    return f"0f{struct.pack('>f', operand).hex()}" if is_float else str(int(operand))


def _format_vector(registers: Sequence[Register]) -> str:
    return "{" + ", ".join(register.name for register in registers) + "}"


@dataclasses.dataclass
class _Scope:
    """The instructions and available expressions of the kernel's body, or of a loop's."""

    lines: list[str] = dataclasses.field(default_factory=list)
    expressions: dict[str, Register] = dataclasses.field(default_factory=dict)


class Emitter:
    """Implements `Threads` by appending instructions to `lines`."""

    math: Any = _Math

    def __init__(self) -> None:
        self._scopes, self._loop_count = [_Scope()], 0
        self._register_counts = collections.Counter[RegisterType]()
        self.block_idx = self.read_special_register("%ctaid.x", "s32")
        self.thread_idx = self.read_special_register("%tid.x", "s32")
        self.zero = self.to_register(0.0)

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    def allocate_register(self, register_type: RegisterType) -> Register:
        """Returns a new virtual register of `register_type`."""
        name = f"{_REGISTER_FILES[register_type][1]}{self._register_counts[register_type]}"
        self._register_counts[register_type] += 1
        return Register(self, register_type, name, depth=self.depth)

    def emit_expression(
        self, opcode: str, result_type: RegisterType, *operands: Operand
    ) -> Register:
        """Appends an instruction without side effects, unless its result is already in scope.

        Index arithmetic is hoisted out of the loops that do not change its operands.
        """
        depth = self.depth
        if result_type in ("s32", "s64") and opcode.startswith(_INDEX_OPCODES):
            depth = max((x.depth for x in operands if isinstance(x, Register)), default=0)
        text = ", ".join(_format_operand(x, opcode.endswith("f32")) for x in operands)
        return self._emit_once(opcode, result_type, text, depth)

    def _emit_once(
        self, opcode: str, result_type: RegisterType, operands: str, depth: int
    ) -> Register:
        key = f"{opcode} {operands}"
        for scope in self._scopes:
            if key in scope.expressions:
                return scope.expressions[key]
        result = self._scopes[depth].expressions[key] = self.allocate_register(result_type)
        result.depth = depth
        self._scopes[depth].lines.append(f"{opcode} {result.name}, {operands};")
        return result

    def read_special_register(self, name: str, register_type: RegisterType) -> Register:
        """Reads `name`, a PTX special register or an operand of the inline assembly."""
        return self._emit_once(f"mov.u{register_type[1:]}", register_type, name, 0)

    def to_register(self, value: Operand) -> Register:
        """Returns `value`, moved into a register if it is a constant."""
        if isinstance(value, Register):
            return value
        register_type: RegisterType = "f32" if isinstance(value, float) else "s32"
        return self.emit_expression(f"mov.{register_type}", register_type, value)

    def _emit_moves(
        self, sources: Sequence[Any], targets: Sequence[Register] = ()
    ) -> list[Register]:
        """Copies to `targets`, or to new registers."""
        sources = [self.to_register(x) for x in sources]
        targets = list(targets) or [self.allocate_register(x.type) for x in sources]
        for target, source in zip(targets, sources, strict=True):
            self.lines.append(f"mov.{target.type} {target.name}, {source.name};")
        return targets

    def divmod(self, index: Vector, divisor: int) -> tuple[Vector, Vector]:
        if not isinstance(index, Register):
            return divmod(index, divisor)
        if divisor.bit_count() == 1:
            quotient = self.emit_expression("shr.u32", "s32", index, divisor.bit_length() - 1)
            return quotient, index & (divisor - 1)
        quotient = self.emit_expression("div.u32", "s32", index, divisor)
        return quotient, index - quotient * divisor

    def fori_loop[T](self, trip_count: int, body: Callable[[Vector, T], T], carry: T) -> T:
        if trip_count == 1:
            return body(0, carry)
        initial, treedef = jax.tree.flatten(carry)
        counter, *carried = self._emit_moves([0, *initial])
        self._scopes.append(_Scope())
        self._loop_count += 1
        label = f"LOOP{self._loop_count}"
        # Programs unroll explicitly. Tools read the comment to count executed instructions.
        self.lines.extend([f"{label}:", f'.pragma "nounroll"; // {trip_count} iterations'])
        for register in counter, *carried:
            register.depth = self.depth
        updated = jax.tree.leaves(body(counter, jax.tree.unflatten(treedef, carried)))
        # Copy through temporaries, because an updated value may be another carried register.
        temporaries = self._emit_moves([counter + 1, *updated])
        self._emit_moves(temporaries, [counter, *carried])
        self.lines.append(f"@{(temporaries[0] < trip_count).name} bra.uni {label};")
        loop = self._scopes.pop()
        self.lines.extend(loop.lines)
        for register in carried:
            register.depth = self.depth
        result: T = jax.tree.unflatten(treedef, carried)
        return result

    def shuffle_xor(self, value: Vector, lane_mask: int) -> Vector:
        operands = value, lane_mask, WARP_SIZE - 1, _FULL_WARP_MASK
        return self.emit_expression("shfl.sync.bfly.b32", value.type, *operands)

    def sync_warp(self) -> None:
        self.lines.append(f"bar.warp.sync {_FULL_WARP_MASK};")

    def sync_block(self) -> None:
        self.lines.append("bar.sync 0;")

    def round(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        words = self.pack(values, dtype)
        return words if dtype == "tf32" else [x for w in words for x in self.unpack_bfloat16(w)]

    def pack(self, values: Sequence[Vector], dtype: MatmulDtype) -> list[Vector]:
        if dtype == "tf32":
            words = [self.emit_expression("cvt.rna.tf32.f32", "f32", x) for x in values]
            # Rounding a rounded value again needs no instruction.
            self._scopes[-1].expressions.update({f"cvt.rna.tf32.f32 {x.name}": x for x in words})
            return words
        pairs = zip(values[::2], values[1::2], strict=True)
        return [self.emit_expression("cvt.rn.bf16x2.f32", "s32", high, low) for low, high in pairs]

    def unpack_bfloat16(self, word: Register) -> list[Register]:
        """Returns the low and the high half of `word`, as float32."""
        low = self.emit_expression("shl.b32", "f32", word, _BFLOAT16_BITS)
        high = self.emit_expression("and.b32", "f32", word, -(1 << _BFLOAT16_BITS))
        # Packing the two values again needs no instruction.
        self._scopes[-1].expressions[f"cvt.rn.bf16x2.f32 {high.name}, {low.name}"] = word
        return [low, high]

    def mma(
        self, a: Sequence[Vector], b: Sequence[Vector], c: Sequence[Vector], dtype: MatmulDtype
    ) -> list[Vector]:
        d = [self.allocate_register("f32") for _ in c]
        self.lines.append(f"{_MMA_OPCODES[dtype]} {', '.join(map(_format_vector, (d, a, b, c)))};")
        return d

    def get_source(self) -> str:
        """Returns the register declarations and the instructions, as one PTX block."""
        declarations = [
            f".reg .{storage_type} {prefix}<{count}>;"
            for register_type, count in self._register_counts.items()
            for storage_type, prefix in [_REGISTER_FILES[register_type]]
        ]
        return "\n".join(["{", *declarations, *self.lines, "}"])


@dataclasses.dataclass(frozen=True)
class _PtxMemory:
    """Implements `Memory` by appending loads and stores to `emitter`."""

    emitter: Emitter
    base: Register
    dtype: np.dtype
    load_opcode: str
    store_opcode: str

    def _format_address(self, offset: AffineIndex) -> str:
        emitter, itemsize, address = self.emitter, self.dtype.itemsize, self.base
        index = emitter.to_register(offset.variable)
        if address.type == "s64":  # ptxas merges these two, but would split a `mad.wide`.
            byte_offset = emitter.emit_expression("mul.wide.s32", "s64", index, itemsize)
            address = emitter.emit_expression("add.s64", "s64", address, byte_offset)
        else:  # The terms of outer loops come first, so that their sum is loop-invariant.
            for term, factor in sorted(index.get_terms(), key=lambda pair: pair[0].depth):
                address = emitter.emit_expression(
                    "mad.lo.s32", "s32", term, factor * itemsize, address
                )
        return f"[{address.name}+{itemsize * offset.constant}]"

    def _emit_access(
        self, opcode: str, words: Sequence[Register], operands: str, mask: Mask
    ) -> None:
        predicate = "" if mask is None else f"@{mask.name} "
        vector = f".v{len(words)}" if len(words) > 1 else ""
        self.emitter.lines.append(f"{predicate}{opcode}{vector}.b{words[0].type[1:]} {operands};")

    def load(self, offset: AffineIndex, count: int, mask: Mask) -> list[Vector]:
        emitter, address = self.emitter, self._format_address(offset)
        word_count = count * self.dtype.itemsize // _WORD_BYTES
        word_type: RegisterType = "f32" if self.dtype == np.float32 else "s32"
        words = [emitter.allocate_register(word_type) for _ in range(word_count)]
        words = words or [emitter.allocate_register("b16")]
        if mask is not None:
            emitter.lines.extend(f"mov.b{word.type[1:]} {word.name}, 0;" for word in words)
        self._emit_access(self.load_opcode, words, f"{_format_vector(words)}, {address}", mask)
        if self.dtype != jnp.bfloat16:
            return words
        words = words if word_count else [emitter.emit_expression("cvt.u32.u16", "s32", words[0])]
        return [value for word in words for value in emitter.unpack_bfloat16(word)][:count]

    def store(self, offset: AffineIndex, values: Sequence[Vector], mask: Mask) -> None:
        words = [self.emitter.to_register(value) for value in values]
        if self.dtype == jnp.bfloat16 and len(words) == 1:
            words = [self.emitter.emit_expression("cvt.rn.bf16.f32", "b16", words[0])]
        elif self.dtype == jnp.bfloat16:
            words = self.emitter.pack(words, "bfloat16")
        operands = f"{self._format_address(offset)}, {_format_vector(words)}"
        self._emit_access(self.store_opcode, words, operands, mask)

    def prefetch(self, offset: AffineIndex) -> None:
        self.emitter.lines.append(f"prefetch.global.L2 {self._format_address(offset)};")


def translate_launch(launch: Launch) -> str:
    """Returns the program of `launch` as inline assembly.

    Its operands are the addresses of `launch.inputs`, of `launch.outputs` and, if there is any, of
    the block's shared memory.
    """
    emitter = Emitter()
    create_memory = functools.partial(_PtxMemory, emitter)
    pointers, read_only = {}, set(launch.inputs) - {launch.overwritten_input}
    for index, (name, array) in enumerate((launch.inputs | launch.outputs).items()):
        base = emitter.read_special_register(f"${index}", "s64")
        load_opcode = "ld.global.nc" if name in read_only else "ld.global"
        pointers[name] = Pointer(create_memory(base, array.dtype, load_opcode, "st.global"))
    if launch.smem_sizes:
        base = emitter.read_special_register(f"${len(pointers)}", "s32")
        smem_pointer = Pointer(create_memory(base, np.dtype(np.float32), "ld.shared", "st.shared"))
        for name, size in launch.smem_sizes.items():
            pointers[name], smem_pointer = smem_pointer, smem_pointer + size
    launch.program(emitter, pointers)
    return emitter.get_source()
