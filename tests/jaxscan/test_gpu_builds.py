"""Tests that compile the kernels and the training step for GPUs that are not installed."""

import json
import math
import re
import sys

import pytest

from experiments.benchmarks.disassembly import count_executed_instructions
from experiments.machine_code import _CASES as CASES
from tests.helpers import OPTIMIZED_XLA_ENV, run_module
from tests.jaxscan.programs import gpu_builds
from tests.jaxscan.sass import measure_h100_scan

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA plugins only for Linux"),
]

LAUNCHES_PER_SCAN = 6
FUSED_BACKWARD_KERNELS = "norm_linear_backward", "gated_linear_backward", "depthwise_gradient"


def find_slices_passed_to_kernels(hlo):
    """Returns the kinds of slice that XLA passes to a kernel as a pointer into another array."""
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", hlo, re.MULTILINE | re.DOTALL)
    kernel_fusions = "".join(fusion for fusion in fusions if "mosaic_gpu" in fusion)
    return set(re.findall(r" ([a-z-]*slice)\(", kernel_fusions))


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_120"])
def test_scan_kernels_compile_at_model_shapes(run_for_target, target):
    cases = CASES[::7]
    assert [fused for _, fused in cases] == [False] * 3 + [True] * 2
    for scan, fused in cases:
        kernels = run_for_target(target, gpu_builds.compile_scan_kernels, scan.sizes, fused)
        assert len(kernels) == LAUNCHES_PER_SCAN
        assert not re.search(r"\b(atom|red)\.", "".join(kernels))


@pytest.mark.parametrize("target", ["sm_120", "sm_80"])
def test_bfloat16_training_kernels_compile_with_bfloat16_outputs(run_for_target, target):
    launches = run_for_target(target, gpu_builds.compile_bfloat16_training_kernels)
    for expected_name in (*FUSED_BACKWARD_KERNELS, "multi_head_scan_forward", "depthwise_forward"):
        output_dtypes = [dtypes for name, dtypes in launches if name == expected_name]
        assert output_dtypes, expected_name
        assert all("bfloat16" in dtypes for dtypes in output_dtypes), expected_name


def test_machine_code_cases_have_every_model_shape():
    assert len(CASES) == 29


@pytest.mark.parametrize(("scan", "fused"), CASES, ids=str)
def test_scan_kernels_meet_h100_instruction_budget_without_spills(tmp_path, scan, fused):
    row = measure_h100_scan(scan.sizes, fused, tmp_path)
    assert (row["launches"], row["atomics"], row["spilled_bytes"]) == (LAUNCHES_PER_SCAN, 0, 0)
    assert fused or row["instructions"] <= 35
    # Four launches have one exponential per element, so this checks the loops' trip counts.
    assert 4 < row["exponentials"] < 4.7


def test_machine_code_agrees_with_measure_h100_scan(tmp_path):
    """The program compiles through Mosaic, so this validates the faster measurement."""
    index, path = len(CASES) - 1, tmp_path / "code.json"
    flags = "sm_90", "--first", index, "--json", path
    run_module("experiments.machine_code", *flags, env=OPTIMIZED_XLA_ENV)
    (row,) = json.loads(path.read_text())
    scan, fused = CASES[index]
    expected = measure_h100_scan(scan.sizes, fused, tmp_path)
    assert row["fused"] == fused
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "loop_end",
    [["@P0 BRA `(.L0)", "EXIT"], ["@P0 EXIT", "BRA `(.L0)"]],
    ids=["exit after loop", "exit inside loop"],
)
def test_count_executed_instructions_applies_trip_counts(loop_end):
    lines = [
        "MOV",
        ".L0:",
        "FADD",
        ".L1:",
        "FMUL",
        "@P1 BRA `(.L1)",
        *loop_end,
        "NOP",
        "BRA `(.L1)",
    ]
    sass = "\n".join(line if line.endswith(":") else f"  /*0*/ {line} ;" for line in lines)
    counts = count_executed_instructions("// 3 iterations\n// 5 iterations", sass)
    assert [counts[opcode] for opcode in ("MOV", "FADD", "FMUL", "NOP")] == [1, 3, 15, 0]


def test_auto_uses_xla_and_warns_once_before_ampere(run_for_target):
    program, log = run_for_target("sm_75", gpu_builds.compile_with_log)
    assert "mosaic_gpu" not in program
    (message,) = log
    assert re.fullmatch(r"Using the slower XLA.* compute capability 8\.0 .* has 7\.5", message)


def test_run_launch_copies_sliced_operands(run_for_target):
    """Mosaic fails to launch on a pointer that is not aligned to 256 bytes."""
    hlo = run_for_target("sm_90", gpu_builds.compile_sliced_operands)
    assert all(name in hlo for name in ("selective_scan_forward", "norm_gradient"))
    assert not find_slices_passed_to_kernels(hlo)


def test_kernels_lower_under_vmap_in_checked_shard_map(run_for_target):
    names = run_for_target("sm_90", gpu_builds.lower_vmap_in_shard_map, device_count=2)
    assert names >= {"multi_head_scan_backward", "norm_gradient", "norm_linear_backward"}


def test_training_step_for_eight_h100s_uses_kernels_and_only_all_reduce(run_for_target):
    hlo, peak_bytes = run_for_target("sm_90", gpu_builds.compile_data_parallel_step, device_count=8)
    assert all(f"multi_head_scan_{name}" in hlo for name in ("summary", "forward", "backward"))
    assert all(name in hlo for name in FUSED_BACKWARD_KERNELS)
    assert "mosaic_gpu" in hlo
    assert find_slices_passed_to_kernels(hlo) <= {"dynamic-slice"}  # A loop's slices are aligned.
    assert 'custom_call_target="jaxscan_' not in hlo
    opcodes = set(re.findall(r" ([a-z-]+)\(", hlo))
    assert opcodes & {"all-reduce", "all-reduce-start"}
    assert not {x for x in opcodes if re.match("all-gather|all-to-all|collective-permute", x)}
    moved_shapes = re.findall(r"f32\[([\d,]+)\]\S* (?:gather|scatter|copy)\(", hlo)
    constant_shapes = re.findall(r"\[([\d,]+)\]\S* constant\(", hlo)
    batch_pixels, scan_order_size = 8 * 128**2, 128**2
    for shapes, size_limit in (moved_shapes, batch_pixels), (constant_shapes, scan_order_size):
        assert all(math.prod(map(int, shape.split(","))) < size_limit for shape in shapes)
    assert peak_bytes < 6 * 2**30


def test_profile_target_reports_step_memory_and_traffic(tmp_path):
    """The network has one Mamba block, in the pixel branch, where PixMamba's memory peaks."""
    model = ["--model.block", "resblock", "--model.upsampler", "conv", "--model.pixel-stages", 1]
    model += ["--model.depths", 1, 1]
    flags = ["--config", "uieb", *model, "--target", "sm_90", "--json", tmp_path / "profile.json"]
    run_module("jaxrestore.profile", *flags, env=OPTIMIZED_XLA_ENV)
    profile = json.loads((tmp_path / "profile.json").read_text())
    costs = {name: profile[name] for name in ("peak_bytes", "bytes_moved")}
    assert profile["stages"] == [{"crop": 256, "batch": 16} | costs]
    assert 5 * profile["peak_bytes"] < profile["bytes_moved"] < 100e9
    assert 2**30 < profile["peak_bytes"] < 4.5 * 2**30
    assert profile["flops"] > profile["params"] > 10**6
