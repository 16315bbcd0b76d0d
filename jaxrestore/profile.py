"""Count a model's parameters and FLOPs, time it, or estimate a training step's GPU memory."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxrestore import cli
from jaxrestore.config import Config, Stage
from jaxrestore.config.constraints import JsonPath, PositiveInt
from jaxrestore.errors import require
from jaxrestore.io.files import to_json, write_json
from jaxrestore.io.path_checks import check_output_paths

if TYPE_CHECKING:
    from jaxrestore.analysis.measure import CompiledBenchmark

_FLOPS_CONVENTION = "multiply-adds of one forward pass, counted as in this model's paper"
_DEFAULT_IMAGE_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Options(Config):
    """A training config, and what to measure for it."""

    size: PositiveInt | None = None
    """The image's height and width. By default 256, or the config's crop sizes for a step."""
    measure: bool = False
    """Also time a forward pass on this machine, in total and by kernel and layer."""
    measure_step: bool = False
    """Also time a training step of the first stage, on one device."""
    target: str | None = None
    """Compile a training step for this GPU, such as sm_90, and count its memory and traffic."""
    devices: PositiveInt = 1
    """For --target: the number of GPUs that the batch is sharded over."""
    json: JsonPath | None = None
    """Also write the results to this .json file."""


def _estimate_step_memory(
    config: Config, stages: list[Stage], target: str, device_count: int
) -> dict[str, Any]:
    """Compiles each stage's step for the GPU `target`, which need not be present."""
    from jaxrestore.analysis import measure, traffic
    from jaxrestore.training.partition import choose_pixels_per_pass, get_memory_limit
    from jaxscan.offline import TARGETS, compile_only_devices

    require(target in TARGETS, f"--target must be one of {', '.join(TARGETS)}, got {target!r}")
    require(
        importlib.util.find_spec("jax_plugins"),
        "--target requires JAX's CUDA plugin, but no GPU: pip install jax-cuda13-plugin"
        " nvidia-cuda-nvcc",
    )
    stage_results = []
    with compile_only_devices(target, device_count) as gpus:
        pixels_per_pass = choose_pixels_per_pass(config, get_memory_limit(gpus[0]))
        config = config.changed({"pixels_per_pass": pixels_per_pass})
        for stage in dict.fromkeys(stages):
            step = measure.compile_step(config, stage, gpus)
            costs = {
                "peak_bytes": measure.get_peak_bytes(step),
                "bytes_moved": traffic.count_bytes_moved(step.as_text() or ""),
            }
            stage_results.append({"crop": stage.crop, "batch": stage.batch} | costs)
    return {
        "target": target,
        "devices": device_count,
        "peak_bytes": max(result["peak_bytes"] for result in stage_results),
        "bytes_moved": max(result["bytes_moved"] for result in stage_results),
        "pixels_per_pass": config.pixels_per_pass,
        "stages": stage_results,
    }


def _measure_program(name: str, prepare: Callable[..., "CompiledBenchmark"]) -> dict[str, Any]:
    """Returns the wall-clock time and the device time. The tables go to standard error."""
    import jax

    from jaxrestore.analysis import device_time

    benchmark = prepare()
    seconds = benchmark.measure_time()
    if jax.default_backend() == "gpu":  # noqa: TID251
        del benchmark  # Frees its arguments before the second program's are allocated.
        benchmark = prepare(command_buffers=False)
    summary = device_time.measure_device_time(benchmark.call, benchmark.compiled)
    for table_name in ("by_kernel", "by_layer"):
        table = device_time.format_table(summary, table_name)
        print(f"Device time of one {name} call:\n{table}\n", file=sys.stderr)
    return {f"{name}_seconds": seconds, f"{name}_device_time": summary}


def _measure_step(config: Config) -> dict[str, Any]:
    from jaxrestore.analysis import measure
    from jaxrestore.training import cluster
    from jaxrestore.training.partition import choose_pixels_per_pass

    pixels_per_pass = choose_pixels_per_pass(config, cluster.get_min_device_memory())
    _, stage = config.get_stage_ranges()[0]
    config = config.changed({"pixels_per_pass": pixels_per_pass})
    results = _measure_program("step", partial(measure.prepare_step, config, stage))
    return results | {"step_input": (stage.batch, stage.crop, stage.crop)}


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore profile`, and prints the results as JSON."""
    options, flag_keys = cli.parse_config_as(Options, argv, "profile", __doc__)
    check_output_paths([options.json], [options.init_from])
    config = options if options.size is None else options.changed({"crop": options.size})
    from jaxrestore.analysis import flops, measure

    # FLOPs and latency are for one image unless --batch is given, whatever the config's batch is.
    batch_size = options.batch if "batch" in flag_keys and options.batch else 1
    image_size = options.size or _DEFAULT_IMAGE_SIZE
    shape = batch_size, image_size, image_size
    results = {
        "params": flops.count_params(config.model),
        "flops": flops.count_flops(config.model, *shape),
        "flops_convention": _FLOPS_CONVENTION,
        "input": shape,
    }
    if options.measure:
        results |= _measure_program("forward", partial(measure.prepare_inference, config, *shape))
    if options.measure_step:
        results |= _measure_step(config)
    if options.target:
        stages = [dataclasses.replace(stage, share=1) for _, stage in config.get_stage_ranges()]
        results |= _estimate_step_memory(config, stages, options.target, options.devices)
    # The complete tables have hundreds of rows, so only --json receives them.
    summary = {key: value for key, value in results.items() if not key.endswith("_device_time")}
    print(to_json(summary, indent=2))
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    cli.run_command(main)
