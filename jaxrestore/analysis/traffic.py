"""Counts the bytes that a compiled GPU program's kernels read and write, from its HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY_TYPE = re.compile(r"\b[a-z]+?(\d*)\[([\d,]*)\]")
_OPERAND_NAME = re.compile(r"%([\w.-]+)")
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(\d+)')
_KERNEL_OPCODES = ("fusion", "custom-call", "copy")
_SLICING_OPCODES = ("dynamic-slice", "slice", "gather")
_ASYNC_SUFFIX = "-start"
_ENTRY_NAME = "entry"


@dataclasses.dataclass(frozen=True)
class _Instruction:
    result_bytes: int
    opcode: str
    operand_names: list[str]
    attributes: str

    def get_callee_name(self, attribute: str) -> str:
        """Returns the name of the computation in `attribute`, or "" if there is none."""
        match = re.search(rf"\b{attribute}=%([\w.-]+)", self.attributes)
        return match[1] if match else ""


type _Computation = dict[str, _Instruction]


def _count_type_bytes(hlo_type: str) -> int:
    """Sums the arrays of a type such as `(f32[2,3], pred[4])`. A `pred` has one byte."""
    byte_count = 0
    for bits, shape in _ARRAY_TYPE.findall(hlo_type):
        element_bytes = int(bits) // 8 if bits else 1
        byte_count += element_bytes * math.prod(int(size) for size in shape.split(",") if size)
    return byte_count


def _parse_computation(text: str) -> _Computation:
    instructions = {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            name, hlo_type, opcode, operands, attributes = match.groups("")
            instructions[name] = _Instruction(
                _count_type_bytes(hlo_type), opcode, _OPERAND_NAME.findall(operands), attributes
            )
    return instructions


def _iterate_users(name: str, computation: _Computation) -> Iterator[_Instruction]:
    """Yields the instructions that read `name`, directly or through bitcasts."""
    for user_name, user in computation.items():
        if name not in user.operand_names:
            continue
        if user.opcode == "bitcast":
            yield from _iterate_users(user_name, computation)
        else:
            yield user


def _count_unaccessed_bytes(fusion: _Computation) -> int:
    """Returns the bytes of operands and results outside the slices that `fusion` accesses."""
    byte_count = 0
    for name, instruction in fusion.items():
        if instruction.opcode == "dynamic-update-slice":
            # The buffer is both an operand and the result, and only the update is written.
            update = fusion[instruction.operand_names[1]]
            byte_count += 2 * instruction.result_bytes - update.result_bytes
        elif instruction.opcode == "parameter":
            users = list(_iterate_users(name, fusion))
            if users and all(user.opcode in _SLICING_OPCODES for user in users):
                sliced_bytes = sum(user.result_bytes for user in users)
                byte_count += max(0, instruction.result_bytes - sliced_bytes)
    return byte_count


def kernel_bytes(program: str) -> Iterator[tuple[str, int]]:
    """Yields each kernel's name, and the bytes that it reads and writes in one program execution.

    Args:
        program: The HLO text of a compiled program. A kernel in a loop is counted for every
            iteration, or once if the trip count is unknown.
    """
    computations = {
        _ENTRY_NAME if is_entry else name: _parse_computation(body)
        for is_entry, name, body in _COMPUTATION.findall(program)
    }

    def iterate_kernels(computation_name: str, execution_count: int) -> Iterator[tuple[str, int]]:
        computation = computations[computation_name]
        for name, instruction in computation.items():
            if instruction.opcode == "while":
                match = _TRIP_COUNT.search(instruction.attributes)
                trip_count = int(match[1]) if match else 1
                body_name = instruction.get_callee_name("body")
                yield from iterate_kernels(body_name, execution_count * trip_count)
            elif instruction.opcode == "call":
                yield from iterate_kernels(instruction.get_callee_name("to_apply"), execution_count)
            elif instruction.opcode.removesuffix(_ASYNC_SUFFIX) in _KERNEL_OPCODES:
                byte_count = instruction.result_bytes
                # The result type of an asynchronous kernel already includes its operands.
                if not instruction.opcode.endswith(_ASYNC_SUFFIX):
                    operand_names = set(instruction.operand_names)
                    byte_count += sum(computation[key].result_bytes for key in operand_names)
                fusion = computations.get(instruction.get_callee_name("calls"), {})
                yield name, execution_count * max(0, byte_count - _count_unaccessed_bytes(fusion))

    return iterate_kernels(_ENTRY_NAME, 1)


def count_bytes_moved(program: str) -> int:
    """Returns the sum of `kernel_bytes` over the HLO text `program`."""
    return sum(byte_count for _, byte_count in kernel_bytes(program))
