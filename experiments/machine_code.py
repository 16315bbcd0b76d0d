"""Compiles the scan's kernels for a GPU that need not be present, and reports on the machine code.

    python -m experiments.machine_code sm_90 [--json FILE]

The figures are compile-time counts, not timings. Instructions, exponentials and temporary bytes are
per (token, channel, state), summed over the six launches of a forward and a backward pass. The
command needs the `test` dependency group.
"""

import argparse
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from experiments.benchmarks import Row, disassembly, workloads
from experiments.benchmarks.workloads import LANGUAGE_MODEL_SCAN, MODEL_SCANS, ScanShape
from jaxrestore.evaluation.tables import format_markdown_table
from jaxrestore.io.files import write_json
from jaxrestore.training.step import get_replicated_sharding, make_mesh
from jaxscan.backends.gpu import mosaic
from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK, Launch
from jaxscan.offline import TARGETS, compile_only_devices

_CASES = [
    *((scan, False) for scan in [*MODEL_SCANS, LANGUAGE_MODEL_SCAN]),
    *((scan, True) for scan in MODEL_SCANS if scan.is_fusable),
]
"""The `scan` and `fused` arguments of `analyze_scan`."""

_WORDS_PER_KIB = 256
_EXPONENTIAL_OPCODE = "MUFU"
_ATOMIC_OPCODE = re.compile("ATOM.?|REDG?")

_serial_numbers = itertools.count()


def _lower_scan(
    scan: ScanShape, gpu: jax.Device, fused: bool
) -> tuple[jax.stages.Lowered, dict[str, Launch]]:
    """Returns the lowered forward and backward pass, and its launches by kernel name."""
    function = workloads.compute_multi_head_scan_vjp if fused else workloads.compute_scan_vjp
    specs = jax.eval_shape(scan.make_multi_head_inputs if fused else scan.make_inputs)
    sharding = get_replicated_sharding(make_mesh([gpu]))
    inputs = [spec.update(sharding=sharding) for spec in specs]
    launch_by_name: dict[str, Launch] = {}
    run_launch = mosaic.run_launch

    def record_launch(launch: Launch) -> Any:
        # Mosaic does not dump a kernel that it has already compiled under the same name.
        launch.program.__name__ += f"_{next(_serial_numbers)}"
        launch_by_name[launch.program.__name__] = launch
        return run_launch(launch)

    with mock.patch.object(mosaic, "run_launch", record_launch):
        lowered = jax.jit(function, static_argnums=1).lower(inputs, "auto")
    return lowered, launch_by_name


def analyze_scan(scan: ScanShape, gpu: jax.Device, fused: bool) -> Row:
    """Returns the resource use and instruction counts of a forward and a backward pass on `gpu`.

    The op is `multi_head_scan` if `fused`, and `selective_scan` otherwise.
    """
    lowered, launch_by_name = _lower_scan(scan, gpu, fused)
    compiled, ptx_modules, ptxas_output = disassembly.compile_and_dump(lowered)
    count_by_opcode = Counter[str]()
    for ptx in ptx_modules:
        kernel_name = re.findall(r"\.entry (\w+)_mosaic_gpu", ptx)[0]
        thread_count = launch_by_name[kernel_name].block_count * THREADS_PER_BLOCK
        sass = disassembly.convert_ptx_to_sass(ptx)
        for opcode, count in disassembly.count_executed_instructions(ptx, sass).items():
            count_by_opcode[opcode] += count * thread_count
    shared_words = max(sum(launch.smem_sizes.values()) for launch in launch_by_name.values())
    atomic_opcodes = filter(_ATOMIC_OPCODE.fullmatch, count_by_opcode)
    memory: Any = compiled.memory_analysis()
    return {
        "scan": str(scan),
        "fused": fused,
        "launches": len(ptx_modules),
        "registers": max(map(int, re.findall(r"Used (\d+) registers", ptxas_output))),
        "shared_kib": shared_words / _WORDS_PER_KIB,
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", ptxas_output))),
        "atomics": sum(count_by_opcode[opcode] for opcode in atomic_opcodes),
        "instructions": round(count_by_opcode.total() / scan.element_count, 2),
        "exponentials": round(count_by_opcode[_EXPONENTIAL_OPCODE] / scan.element_count, 2),
        "temporary_bytes": round(memory.temp_size_in_bytes / scan.element_count, 2),
    }


def _format_cells(row: Row) -> list[str]:
    return [f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values()]


def main() -> None:
    """Prints a Markdown table with a row for each selected shape."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=TARGETS, help="the GPU architecture")
    parser.add_argument("--every", type=int, default=1, help="the stride through the shapes")
    parser.add_argument("--first", type=int, default=0, help="the index of the first shape")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    cases = _CASES[options.first :: options.every]
    with compile_only_devices(options.target) as (gpu,):
        rows = [analyze_scan(scan, gpu, fused) for scan, fused in cases]
    print(format_markdown_table([list(rows[0]), *map(_format_cells, rows)]))
    if options.json:
        write_json(options.json, rows)


if __name__ == "__main__":
    main()
