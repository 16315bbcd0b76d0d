"""Jobs that time the reference implementations in PyTorch: mamba-ssm and the authors' models."""

import collections
import dataclasses
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from experiments import REPOSITORY_ROOT
from experiments.benchmarks import Row, workloads
from experiments.benchmarks.gpu.protocol import (
    describe_exception,
    hold_gpu_lock,
    is_out_of_memory,
    set_gpu_lock,
)
from experiments.benchmarks.gpu.reference_scan_op import register_scan_op
from jaxrestore.analysis.measure import time_calls
from jaxrestore.config import load_config

_CONSTRUCTOR_ARGUMENTS_PATH = REPOSITORY_ROOT / "tests/fixtures/reference/full_size/counts.json"
_MAX_KERNEL_NAME_LENGTH = 120
_BLOCK_CLASS_NAMES = ("MambaFormerBlock", "VSSBlock")
_COMPILE_MODES = ("fullgraph", "graph breaks", "disabled")
"""In order of preference. Each is the fallback of the one before it."""


def _import_torch() -> Any:
    return importlib.import_module("torch")


def _import_scan_interface() -> Any:
    return importlib.import_module("mamba_ssm.ops.selective_scan_interface")


def _profile_kernels(call: Callable[[], object], device: str) -> dict[str, float]:
    """Returns microseconds for one call by CUDA kernel, or on a CPU by top-level operator."""
    torch, repeats = _import_torch(), workloads.SCAN_PROFILE_REPEATS
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with hold_gpu_lock("exclusive"):
        call()
        torch.get_device_module(device).synchronize()
        with torch.profiler.profile(activities=[activity]) as profiler:
            for _ in range(repeats):
                call()
            torch.get_device_module(device).synchronize()
    microseconds: dict[str, float] = collections.defaultdict(float)
    for event in profiler.events():
        if event.device_type.name == device.upper() and event.cpu_parent is None:
            microseconds[event.name[:_MAX_KERNEL_NAME_LENGTH]] += (
                event.time_range.elapsed_us() / repeats
            )
    return microseconds


def _time_scan(scan: workloads.ScanShape, device: str) -> Row:
    torch, selective_scan = _import_torch(), _import_scan_interface().selective_scan_fn
    tensors = (torch.tensor(np.asarray(x), device=device) for x in scan.make_inputs())
    # mamba-ssm has the token axis last. The transposition is not timed.
    *inputs, dy = (
        x.movedim(1, -1).contiguous().requires_grad_() if x.ndim > 2 else x.requires_grad_()
        for x in tensors
    )

    def run_forward_and_backward() -> Any:
        u, delta, A, B, C, D, delta_bias = inputs
        y = selective_scan(u, delta, A, B, C, D, delta_bias=delta_bias, delta_softplus=True)
        torch.autograd.grad(y, inputs, dy)
        return y

    y_sample = workloads.sample_scan_output(run_forward_and_backward().movedim(-1, 1))
    by_kernel = _profile_kernels(run_forward_and_backward, device)
    row = {"microseconds": sum(by_kernel.values()), "by_kernel": by_kernel, "y_sample": y_sample}
    return row | {"passed": bool(by_kernel)}


def time_scans(smoke: bool) -> Iterator[Row]:
    """Yields mamba-ssm's device time, forward and backward, on the inputs that our scan gets."""
    for scan in workloads.list_timed_scans(smoke):
        try:
            row = _time_scan(scan, "cpu" if smoke else "cuda")
        except Exception:
            row = describe_exception()
        _import_torch().cuda.empty_cache()
        yield {"scan": str(scan)} | row


def _build_authors_model(kind: str, authors_directory: Path, smoke: bool) -> Any:
    arguments = json.loads(_CONSTRUCTOR_ARGUMENTS_PATH.read_text())[kind]
    if kind == "pixmamba":
        # Only its FLOP counter needs fvcore, which fails to import with current PyTorch.
        sys.modules["fvcore"] = sys.modules["fvcore.nn"] = mock.MagicMock()
        sys.path.insert(0, str(authors_directory / "pixmamba/classification/models"))
        overrides: Row = {"dims": 16} if smoke else {}
        model_class = importlib.import_module("pixmamba").Backbone_VSSM
        return model_class(**arguments["final"]["args"] | overrides)
    sys.path.insert(0, str(authors_directory / "EAMamba"))
    overrides = {"dim": 16, "num_blocks": [2, 1, 1, 1]} if smoke else {}
    model_class = importlib.import_module("models.eamamba").EAMamba
    return model_class(**arguments["default"]["args"] | overrides, upscale=1)


def _move_scan_indices(model: Any, device: str) -> None:
    """Moves EAMamba's cached scan indices, which it otherwise copies from the host at each call."""
    for module in model.modules():
        if transform := getattr(module, "scan_transform", None):
            for cache in (transform.index_dict, transform.invert_index_dict):
                cache.update({key: indices.to(device) for key, indices in cache.items()})


def _compile_blocks(model: Any, run_model: Callable[[], None]) -> Row:
    """Applies torch.compile to each block in the first mode that runs, and reports that mode."""
    torch, dynamo = _import_torch(), importlib.import_module("torch._dynamo")
    # All blocks share one code object, which is compiled for each shape.
    dynamo.config.recompile_limit = 256
    blocks = [module for module in model.modules() if type(module).__name__ in _BLOCK_CLASS_NAMES]
    failures = {}
    for mode in _COMPILE_MODES:
        torch.compiler.reset()
        dynamo.utils.counters.clear()
        for block in blocks:
            vars(block).pop("forward", None)
            if mode != "disabled":
                fullgraph = mode == "fullgraph"
                block.forward = torch.compile(block.forward, fullgraph=fullgraph, dynamic=False)
        try:
            run_model()
            break
        except Exception:
            failures[mode] = describe_exception()
            if mode == "disabled" or is_out_of_memory(failures[mode]):
                raise
    return {
        "torch_compile": mode,
        "compile_failures": failures,
        "block_count": len(blocks),
        "graph_count": dynamo.utils.counters["stats"]["unique_graphs"],
        "graph_break_count": sum(dynamo.utils.counters["graph_break"].values()),
    }


def time_model(
    config_name: str,
    shape: list[int],
    precision: str,
    train: bool,
    smoke: bool,
    authors_directory: str,
    tuned: bool,
) -> Iterator[Row]:
    """Yields the wall-clock time and the peak memory of the authors' model.

    Args:
        config_name: The shipped config whose architecture is timed.
        shape: The input's (batch, height, width).
        precision: "tf32", or "bfloat16" for autocast. The authors cast the scan's operands to
            float32, so autocast does not change the scan.
        train: Whether to time an AdamW step instead of a forward pass.
        smoke: Whether to run a small model on the CPU.
        authors_directory: Contains the checkouts EAMamba and pixmamba.
        tuned: Whether to keep the scan indices on the device, fuse AdamW and compile each block.
    """
    torch, device = _import_torch(), "cpu" if smoke else "cuda"
    interface = _import_scan_interface()  # The authors' PixMamba would suppress an ImportError.
    if tuned:
        interface.selective_scan_fn = register_scan_op()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    kind = load_config(config_name).model.kind
    model = _build_authors_model(kind, Path(authors_directory), smoke)
    model.to(device).eval()
    batch, height, width = shape
    image = torch.rand(batch, 3, height, width, device=device)
    if any(hasattr(module, "scan_transform") for module in model.modules()):
        # The first call computes EAMamba's scan indices in Python, which needs no GPU lock.
        with torch.no_grad():
            model(image[:1])
        torch.cuda.empty_cache()
    model.train(train)
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)

    def run_model() -> None:
        with (
            torch.set_grad_enabled(train),
            torch.autocast(device, torch.bfloat16, precision == "bfloat16"),
        ):
            output = model(image)
        if train:
            optimizer.zero_grad()
            (output - image).abs().mean().backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()

    row: Row = {"torch": torch.__version__, "shape": shape}
    if tuned:
        start_time = time.perf_counter()
        _move_scan_indices(model, device)
        row |= _compile_blocks(model, run_model)
        row["compile"] = time.perf_counter() - start_time
        torch.cuda.empty_cache()
    set_gpu_lock("memory")
    run_model()
    if not smoke:
        torch.cuda.reset_peak_memory_stats()
    with hold_gpu_lock("exclusive", mode_after="memory"):
        row |= dataclasses.asdict(time_calls(run_model, repeats=5, warmup_calls=1))
    yield row | {"peak_bytes": 0 if smoke else torch.cuda.max_memory_allocated()}
