"""Executes the PTX that Mosaic compiles a kernel to, on the interpreter's threads and memory.

This checks, without a GPU, everything up to NVIDIA's assembler. It supports only the instructions
that the kernels compile to, and requires all threads to take the same branches.
"""

import operator
import re
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from jaxscan.backends.gpu.threads import AffineIndex

_ARRAY_BITS = 40  # A pointer into global array n is n << 40, plus the offset in bytes.
# These are in Mosaic's preamble, and nothing may use their results.
_IGNORED_OPCODES = ("fence", "elect", "shfl.sync.idx", "ret")
_ELEMENTWISE = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "ex2": np.exp2,
    "div": operator.floordiv,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "mov": lambda a: a,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "bfe": lambda a, start, bits: a >> start & (1 << bits) - 1,
}


_DTYPES = {"pred": np.dtype(bool)} | {
    f"{ptx_kind}{bits}": np.dtype(f"{numpy_kind}{bits // 8}")
    for ptx_kind, numpy_kind in {"f": "f", "s": "i", "u": "u", "b": "u"}.items()
    for bits in (16, 32, 64)
}


def _parse_kernel(ptx):
    """Returns (predicate or None, opcode fields, operands) tuples, and each label's index."""
    body = ptx[ptx.index("\n{") : ptx.index("ret;")]
    body = re.sub("[{}]", "", re.sub(r"//.*|^\s*\..*", "", body, flags=re.MULTILINE))
    instructions, labels = [], {}
    for statement in re.split(r";|(?<=:)\n", body):
        words = statement.replace(",", " ").split()
        if not words:
            continue
        predicate = words.pop(0) if words[0].startswith("@") else None
        if words[0].endswith(":"):
            labels[words[0][:-1]] = len(instructions)
        elif not words[0].startswith(_IGNORED_OPCODES):
            instructions.append((predicate, words[0].split("."), words[1:]))
    return instructions, labels


class _Executor:
    def __init__(self, threads, global_arrays, smem):
        self._threads, self._global_arrays, self._smem = threads, global_arrays, smem
        self._registers = {
            "%tid.x": np.int32(threads.thread_idx),
            "%ctaid.x": np.int32(threads.block_idx),
        }
        self._constants = {}

    def _read_operand(self, name, dtype):
        if name.startswith("%"):
            return self._registers[name].view(dtype)
        if (name, dtype) not in self._constants:
            self._constants[name, dtype] = self._parse_constant(name, dtype)
        return self._constants[name, dtype]

    def _parse_constant(self, text, dtype):
        if text.startswith("0f"):
            bits = int(text[2:], 16)
        else:
            bits = 0 if text.startswith("__dynamic_shmem") else int(text.rstrip("U"), 0)
        values = np.full(len(self._threads.global_ids), bits % 2**64, np.uint64)
        if dtype.kind == "b":
            return values.astype(bool)
        return values.astype(f"u{dtype.itemsize}").view(dtype)

    def _access_memory(self, opcode, operands, mask):
        kind, space = opcode[:2]
        base, immediate = re.findall(r"\[(%\w+)\+(-?\d+)\]", " ".join(operands))[0]
        names = [name for name in operands if not name.startswith("[")]
        address = self._registers[base].astype(np.int64) + int(immediate)
        if space == "shared":
            memory, address = self._smem, address % 2**32
        else:  # Round to the nearest array, because inactive threads may point before it.
            indices = (address + 2 ** (_ARRAY_BITS - 1)) >> _ARRAY_BITS
            assert (indices == indices[0]).all()
            memory, address = self._global_arrays[indices[0]], address - (indices << _ARRAY_BITS)
        offset = AffineIndex(address // memory.dtype.itemsize)
        if kind == "prefetch":
            memory.prefetch(offset)
            return
        word_dtype = _DTYPES[opcode[-1]]
        if kind == "st":
            words = np.stack([self._read_operand(name, word_dtype) for name in names], 1)
            memory.store(offset, list(words.view(memory.dtype).T), mask)
            return
        count = len(names) * word_dtype.itemsize // memory.dtype.itemsize
        words = np.stack(memory.load(offset, count, mask), 1).astype(memory.dtype).view(word_dtype)
        for name, word in zip(names, words.T.copy(), strict=True):
            if mask is not None:
                word = np.where(mask, word, self._read_operand(name, word_dtype))
            self._registers[name] = word

    def _multiply_matrices(self, opcode, operands):
        values = [self._read_operand(name, _DTYPES["f32"]) for name in operands[4:]]
        dtype = "bfloat16" if "bf16" in opcode else "tf32"
        results = self._threads.mma(values[:4], values[4:6], values[6:], dtype)
        self._registers.update(zip(operands[:4], results, strict=True))

    def _convert_values(self, target_type, values):
        match target_type:
            case "tf32":
                return self._threads.round(values, "tf32")[0]
            case "bf16x2":  # The first operand is the upper half.
                return self._threads.pack(values[::-1], "bfloat16")[0].copy()
            case "bf16":
                return values[0].astype(jnp.bfloat16)
        return values[0].astype(_DTYPES[target_type])

    def _compute_result(self, opcode, operands):
        name, dtype, read = opcode[0], _DTYPES[opcode[-1]], self._read_operand
        if name == "shfl":
            assert opcode[2] == "bfly"
            return self._threads.shuffle_xor(read(operands[0], dtype), int(operands[1]))
        if name in ("shl", "shr"):
            distance = read(operands[1], _DTYPES["u32"]).astype(dtype)
            return _ELEMENTWISE[name](read(operands[0], dtype), distance)
        values = [read(operand, dtype) for operand in operands[:2]]
        if name == "selp":
            return np.where(read(operands[2], _DTYPES["pred"]), *values)
        if name == "setp":
            result = getattr(operator, opcode[1])(*values)
            if len(operands) == 3:
                return _ELEMENTWISE[opcode[2]](result, read(operands[2], _DTYPES["pred"]))
            return result
        if name == "cvt":
            return self._convert_values(opcode[-2], values)
        if opcode[1] in ("wide", "hi"):
            wide_dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
            product = values[0].astype(wide_dtype) * values[1]
            if opcode[1] == "hi":
                return (product >> 8 * dtype.itemsize).astype(dtype)
            return product + read(operands[2], wide_dtype) if name == "mad" else product
        values += [read(operand, dtype) for operand in operands[2:]]
        return _ELEMENTWISE[name](*values).astype(dtype, copy=False)

    def run_instructions(self, instructions, labels):
        registers, program_counter = self._registers, 0
        while program_counter < len(instructions):
            predicate, opcode, operands = instructions[program_counter]
            program_counter += 1
            mask = registers[predicate.lstrip("@!")] ^ ("!" in predicate) if predicate else None
            match opcode:
                case ["bra", *_]:
                    (is_taken,) = np.unique(True if mask is None else mask)
                    if is_taken:
                        program_counter = labels[operands[0]]
                case ["bar", "warp", *_]:
                    self._threads.sync_warp()
                case ["bar", *_]:
                    self._threads.sync_block()
                case ["ld", space, *_] if space.startswith("param"):
                    index = int(re.findall(r"(\d+)\]", operands[1])[0])
                    pointer = str(index << _ARRAY_BITS)
                    registers[operands[0]] = self._read_operand(pointer, _DTYPES["u64"])
                case ["ld" | "st" | "prefetch", *_]:
                    self._access_memory(opcode, operands, mask)
                case ["mma", *_]:
                    self._multiply_matrices(opcode, operands)
                case _:
                    assert mask is None
                    registers[operands[0]] = self._compute_result(opcode, operands[1:])


def replace_program_with_ptx(launch, ptx):
    """Returns `launch` with a program that executes `ptx`, the result of compiling it."""
    instructions, labels = _parse_kernel(ptx)
    names, overwritten_input = [*launch.inputs, *launch.outputs], launch.overwritten_input

    def execute_ptx(threads, pointers):
        arrays = [pointers[name].memory for name in names]
        if overwritten_input:  # One kernel parameter is both this input and the output.
            index = names.index(overwritten_input)
            source, target = arrays[index], arrays[-1]
            arrays[index] = SimpleNamespace(
                load=source.load, store=target.store, dtype=source.dtype
            )
        _Executor(threads, arrays, pointers["smem"].memory).run_instructions(instructions, labels)

    return launch._replace(
        program=execute_ptx, smem_sizes={"smem": sum(launch.smem_sizes.values())}
    )
