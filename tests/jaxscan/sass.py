"""Counts the machine instructions of a scan's kernels, faster than `experiments.machine_code`.

That program runs Mosaic, ptxas twice and nvdisasm for every kernel. This module wraps the same
inline PTX in entry points itself, and runs ptxas and nvdisasm once for each scan.
"""

import collections
import contextlib
import functools
import importlib
import math
import re
import subprocess
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from experiments.benchmarks.disassembly import count_executed_instructions
from jaxscan.backends import selfcheck
from jaxscan.backends.gpu import mosaic, ptx
from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK
from jaxscan.ops.scan.gpu.kernels import GpuFusedMultiHeadScan, GpuScan
from jaxscan.ops.scan.operands import ScanResult, make_multi_head_specs, make_scan_specs

_H100_TARGET = "sm_90a"
_MODULE_HEADER = f"""
.version 8.0
.target {_H100_TARGET}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
"""


@contextlib.contextmanager
def record_launches():
    """Yields a list that receives each traced launch, whose outputs become zeros."""
    launches = []

    def record_launch(launch):
        specs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in launch.inputs.items()}
        launches.append(launch._replace(inputs=specs))
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in launch.outputs.items()}

    with mock.patch.object(mosaic, "run_launch", record_launch):
        yield launches


def list_scan_launches(sizes, fused):
    """Returns the launches of both passes of a fused multi-head scan, or of a selective scan."""
    if fused:
        kernel, specs = GpuFusedMultiHeadScan(), make_multi_head_specs(sizes)
        cotangent = specs.u
    else:
        kernel, specs = GpuScan(), make_scan_specs(sizes)
        cotangent = ScanResult(specs.u, None)
    assert kernel.get_unsupported_reason(specs) is None
    with record_launches() as launches:
        jax.eval_shape(
            functools.partial(selfcheck.compute_kernel_results, kernel), specs, cotangent
        )
    return launches


def _format_entry(name, launch):
    """Wraps the launch's inline PTX in an entry point with the attributes that Mosaic gives it."""
    indices = range(len(launch.inputs) + len(launch.outputs))
    operands = [*(f"%pointer{i}" for i in indices), "smem"]
    body = re.sub(r"\$(\d+)", lambda match: operands[int(match[1])], ptx.translate_launch(launch))
    parameters = ", ".join(f".param .u64 .ptr .align 256 {name}_{i}" for i in indices)
    return "\n".join(
        [
            f".visible .entry {name}({parameters})",
            f".maxntid {THREADS_PER_BLOCK}, 1, 1",
            ".minnctapersm 1",
            "{",
            f".reg .b64 %pointer<{len(indices)}>;",
            *(f"ld.param.b64 %pointer{i}, [{name}_{i}];" for i in indices),
            body,
            "ret;",
            "}",
        ]
    )


def measure_h100_scan(sizes, fused, directory):
    """Returns some of the columns of `experiments.machine_code`. Writes files to `directory`."""
    launches = {f"kernel{i}": x for i, x in enumerate(list_scan_launches(sizes, fused))}
    entries = {name: _format_entry(name, launch) for name, launch in launches.items()}
    source, cubin = directory / "scan.ptx", directory / "scan.cubin"
    source.write_text("\n".join([_MODULE_HEADER, *entries.values()]))
    tools = Path(importlib.import_module("nvidia.cu13").__path__[0], "bin")
    command = [tools / "ptxas", "-v", f"-arch={_H100_TARGET}", source, "-o", cubin]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    sass = subprocess.check_output([tools / "nvdisasm", "-c", "-ndf", cubin], text=True)
    _, *sections = re.split(r"^\.text\.(\w+):", sass, flags=re.MULTILINE)
    counts = collections.Counter()
    for name, section in zip(sections[::2], sections[1::2], strict=True):
        thread_count = launches[name].block_count * THREADS_PER_BLOCK
        for opcode, count in count_executed_instructions(entries[name], section).items():
            counts[opcode] += count * thread_count
    spills = re.findall(r"(\d+) bytes spill", report)
    assert len(spills) == 2 * len(launches)  # Stores and loads.
    return {
        "launches": len(sections) // 2,
        "spilled_bytes": sum(map(int, spills)),
        "atomics": sum(n for opcode, n in counts.items() if re.fullmatch("ATOM.?|REDG?", opcode)),
        "instructions": counts.total() / math.prod(sizes),
        "exponentials": counts["MUFU"] / math.prod(sizes),
    }
