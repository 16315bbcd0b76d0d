"""The benchmark's `denoiser` and `bundled` parts, which time the bundled models from Python."""

import functools
import importlib.util
from collections.abc import Iterator

from experiments.benchmarks import Row
from experiments.benchmarks.cpu.common import Call, make_noisy_image, measure_time_ratio, time_work
from jaxrestore import bundled
from jaxrestore.inference.restorer import DEFAULT_MODEL, load

_BASELINE_BY_MODEL = {"denoise-small": "ffdnet", "upscale-x2": "vdsr", "upscale-x4": "vdsr"}

_LARGEST_SIZE = (4000, 6000)
_OUTPUT_SIZES = [(500, 500), (1200, 1800), _LARGEST_SIZE]
"""As (height, width)."""


def _prepare_baseline(name: str | None, size: tuple[int, int]) -> Call | None:
    """Returns a warmed-up call of the baseline, or None if there is none or it cannot run."""
    exceeds_memory = name == "vdsr" and size == _LARGEST_SIZE  # Its activations take over 12 GB.
    if name is None or exceeds_memory or not importlib.util.find_spec("onnxruntime"):
        return None
    from experiments.benchmarks.cpu.baseline_networks import BASELINE_BUILDERS

    run_baseline = BASELINE_BUILDERS[name](*size)
    run_baseline()
    return run_baseline


def _time_model(model: str, smoke: bool) -> Iterator[Row]:
    restorer, baseline = load(model), _BASELINE_BY_MODEL.get(model)
    for size in [(64, 64)] if smoke else _OUTPUT_SIZES:
        height, width = size
        image = make_noisy_image(height // restorer.scale, width // restorer.scale)
        restore_image = functools.partial(restorer, image)
        repeats = 1 if size == _LARGEST_SIZE else 5
        row = time_work(f"{model}, {width}x{height}", restore_image, repeats)
        row |= {
            "precision": restorer.network.compute.precision,
            "mode": restorer.plan_inference(*image.shape[:2]).mode,
            "seconds_per_megapixel": row["median"] / (height * width) * 1e6,
        }
        if run_baseline := _prepare_baseline(baseline, size):
            row[f"speed_over_{baseline}"] = measure_time_ratio(run_baseline, restore_image, repeats)
        yield row


def time_denoiser(smoke: bool) -> Iterator[Row]:
    """Yields the time of BM3D, if `bm3d` is installed, then the default model's at each size."""
    if importlib.util.find_spec("bm3d"):
        bm3d = importlib.import_module("bm3d")
        image, sigma = make_noisy_image(500, 500) / 255, 25 / 255
        run_bm3d = functools.partial(bm3d.bm3d_rgb, image, sigma)
        yield time_work("bm3d, 500x500", run_bm3d, repeats=3, warmup_calls=0)
    yield from _time_model(DEFAULT_MODEL, smoke)


def time_other_models(smoke: bool) -> Iterator[Row]:
    """Yields the time of each bundled model except the default one, at each output size."""
    for path in sorted(bundled.WEIGHTS_DIRECTORY.glob("*.safetensors")):
        if path.stem != DEFAULT_MODEL:
            yield from _time_model(path.stem, smoke)
