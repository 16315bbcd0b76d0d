"""Extracts the PTX of Mosaic GPU kernels, and counts the instructions that they execute."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import numpy as np

_STDOUT_DESCRIPTOR = 1
_DUMP_ENVIRONMENT = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
_PTX_MODULE = re.compile(r"^\.version.*?(?=^ptxas |^// Generated|\Z)", re.MULTILINE | re.DOTALL)
_SASS_LABEL_OR_INSTRUCTION = re.compile(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*);", re.MULTILINE)
_OPCODE_AFTER_PREDICATE = re.compile(r"^(?:@\S+ )?(\w+)")
_UNCONDITIONAL_JUMP = re.compile("EXIT|BRA `")
_BRANCH_TARGET = re.compile(r"BRA.*\((\.L\w+)\)")
_TRIP_COUNT_COMMENT = re.compile(r"// (\d+) iterations")


def compile_and_dump(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, list[str], str]:
    """Compiles `lowered`, capturing what Mosaic prints to standard output.

    A dump directory would take three times as long, because it enables every other dump too.

    Returns:
        The program, the PTX of each kernel that had not been compiled before, and the whole
        output, which includes the reports of `ptxas`.
    """
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as log, mock.patch.dict(os.environ, _DUMP_ENVIRONMENT):
        saved_stdout = os.dup(_STDOUT_DESCRIPTOR)
        os.dup2(log.fileno(), _STDOUT_DESCRIPTOR)
        try:
            compiled = lowered.compile()
        finally:
            os.dup2(saved_stdout, _STDOUT_DESCRIPTOR)
            os.close(saved_stdout)
        log.seek(0)
        output = log.read()
    return compiled, _PTX_MODULE.findall(output), output


def convert_ptx_to_sass(ptx: str) -> str:
    """Assembles `ptx` for the architecture that it names, and returns the disassembly."""
    tool_directory = Path(importlib.import_module("nvidia.cu13").__path__[0], "bin")
    ptxas, nvdisasm = tool_directory / "ptxas", tool_directory / "nvdisasm"
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as directory:
        ptx_path, cubin_path = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
        ptx_path.write_text(ptx)
        subprocess.run([ptxas, f"-arch={architecture}", ptx_path, "-o", cubin_path], check=True)
        return subprocess.check_output([nvdisasm, "-c", "-ndf", cubin_path], text=True)


def count_executed_instructions(ptx: str, sass: str) -> Counter[str]:
    """Returns how many times one thread issues each opcode of `sass`.

    A backward branch in `sass` is a loop. Its trip count comes from the comment that jaxscan
    writes into `ptx` for each loop.

    Raises:
        ValueError: If `ptx` and `sass` have different numbers of loops.
    """
    opcodes: list[str] = []
    index_by_label: dict[str, int] = {}
    loops: list[slice] = []
    indices_after_jumps: list[int] = []
    for label, instruction in _SASS_LABEL_OR_INSTRUCTION.findall(sass):
        if label:
            index_by_label[label] = len(opcodes)
            continue
        opcodes.append(_OPCODE_AFTER_PREDICATE.findall(instruction)[0])
        if _UNCONDITIONAL_JUMP.match(instruction):
            indices_after_jumps.append(len(opcodes))
        if (branch := _BRANCH_TARGET.search(instruction)) and branch[1] in index_by_label:
            loops.append(slice(index_by_label[branch[1]], len(opcodes)))

    # The last EXIT may be inside a loop, so the program ends at the first unconditional jump from
    # there on. The remaining code handles diverged warps.
    last_exit_index = max(index for index, opcode in enumerate(opcodes) if opcode == "EXIT")
    program_length = next(index for index in indices_after_jumps if index > last_exit_index)
    loops = [loop for loop in loops if loop.stop <= program_length]
    loops.sort(key=lambda loop: (loop.start, -loop.stop))  # Outer loops first, as in the PTX.
    execution_counts = np.ones(program_length, np.int64)
    for loop, trip_count in zip(loops, _TRIP_COUNT_COMMENT.findall(ptx), strict=True):
        execution_counts[loop] *= int(trip_count)
    count_by_opcode = Counter[str]()
    for opcode, count in zip(opcodes[:program_length], execution_counts.tolist(), strict=True):
        count_by_opcode[opcode] += count
    return count_by_opcode
