"""The benchmark's `host` part: the input pipeline, checkpoints, metrics and scan orders."""

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from experiments.benchmarks import Row
from experiments.benchmarks.cpu.common import make_noisy_image, time_work
from jaxrestore import metrics
from jaxrestore.config import Config, Data, load_config
from jaxrestore.data import pipeline
from jaxrestore.data.splits import prepare_splits
from jaxrestore.io import image_writer
from jaxrestore.models.scan_orders import list_curve_names, make_scan_orders
from jaxrestore.training.checkpoints import CheckpointSaver, CheckpointStore
from jaxrestore.training.input_pipeline import iterate_batches
from jaxrestore.training.step import get_state_shapes, make_mesh

_PIXELS_PER_SECOND_BY_CONFIG = {"sidd": 3.3e6, "uieb": 25e6}
"""An estimate for one H100, which assumes that a step takes as long as its memory traffic."""

_SIMULATED_GPU_COUNT = 8
_PAIR_COUNT = 8
_PATCH_COUNT, _PATCH_SIZE, _BATCH_SIZE = 1024, 128, 64


def _write_dataset(directory: Path, height: int, width: int) -> Data:
    """Writes pairs that are all hard links to one image."""
    image_path = directory / "image.png"
    image_writer.write_image(image_path, make_noisy_image(height, width))
    root = directory / "data"
    for role in ("input", "target"):
        (root / role).mkdir(parents=True)
        for index in range(_PAIR_COUNT):
            os.link(image_path, root / role / f"{index}.png")
    return Data(root, cache=directory / "cache")


def _time_patch_sampling(data: Data, height: int, width: int) -> Iterator[Row]:
    start_time = time.perf_counter()
    splits = prepare_splits(Config(data=data.changed({"threads": 1})))
    yield {
        "work": f"caching {2 * _PAIR_COUNT} images of {width}x{height}",
        "first": time.perf_counter() - start_time,
    }
    seed, channel_counts = 0, (3, 3)
    batch_start_indices = range(0, _PATCH_COUNT, _BATCH_SIZE)
    batches = pipeline.make_batch_dataset(
        splits.training,
        splits.make_patch_sampler(_PATCH_SIZE),
        seed,
        batch_start_indices,
        np.arange(_BATCH_SIZE)[None],
        channel_counts,
    )
    row = time_work(
        f"{_PATCH_COUNT} crops of {_PATCH_SIZE}x{_PATCH_SIZE}, one thread",
        lambda: sum(1 for _ in batches),
    )
    yield row | {"crops_per_second": _PATCH_COUNT / row["median"]}


def _measure_idle_fraction(config: Config, step_seconds: float) -> float:
    """Returns the fraction of time that a simulated device waits for the input pipeline.

    As in training, one step is queued behind the running one. The first batch is not timed.
    """
    batches = iterate_batches(prepare_splits(config), make_mesh(jax.local_devices()[:1]), 0)
    next(batches)
    start_time = step_end_time = time.perf_counter()
    for _ in batches:
        step_start_time = max(step_end_time, time.perf_counter())
        time.sleep(max(0, step_end_time - time.perf_counter()))
        step_end_time = step_start_time + step_seconds
    busy_seconds = (config.steps - 1) * step_seconds
    return 1 - busy_seconds / (step_end_time - start_time)


def _measure_input_wait(data: Data, run_seconds: float) -> Iterator[Row]:
    """Yields the idle fractions of three runs, for the first and the last stage of each config."""
    for config_name, pixels_per_second in _PIXELS_PER_SECOND_BY_CONFIG.items():
        stages = [stage for _, stage in load_config(config_name).get_stage_ranges()]
        for stage in dict.fromkeys((stages[0], stages[-1])):
            pixel_count = stage.batch * stage.crop**2
            step_seconds = pixel_count / (_SIMULATED_GPU_COUNT * pixels_per_second)
            step_count = 2 + round(run_seconds / step_seconds)
            config = Config(data=data, steps=step_count, batch=stage.batch, crop=stage.crop)
            batch_shape = f"{stage.batch} x {stage.crop}x{stage.crop}"
            idle_fractions = [_measure_idle_fraction(config, step_seconds) for _ in range(3)]
            yield {
                "work": f"input wait of {_SIMULATED_GPU_COUNT} GPUs, {config_name}, {batch_shape}",
                "assumed_step_seconds": step_seconds,
                "idle_shares": sorted(idle_fractions),
            }


def _time_checkpoints(directory: Path, config_name: str) -> Iterator[Row]:
    state_shapes, rng = get_state_shapes(load_config(config_name)), np.random.default_rng(0)
    state = jax.tree.map(lambda x: np.asarray(rng.random(x.shape), x.dtype), state_shapes)
    store, steps = CheckpointStore(directory), itertools.count()
    saver = CheckpointSaver(store, keep_last=10, keep_every=None)

    def start_save() -> None:
        saver.save(state._replace(step=np.array(next(steps), np.int32)), (), lambda: None)

    def save_and_wait() -> None:
        start_save()
        saver.wait()

    yield time_work(f"saving a {config_name} checkpoint", save_and_wait, repeats=3)
    yield time_work("the blocking part of a save", start_save, repeats=1, warmup_calls=0)
    saver.close()
    yield time_work("loading a checkpoint", lambda: store.load(0, state_shapes), repeats=3)


def _time_metrics() -> Iterator[Row]:
    image = make_noisy_image(256, 256)
    yield time_work("UIQM, 256x256", lambda: metrics.uiqm(image))
    yield time_work("UCIQE, 256x256", lambda: metrics.uciqe(image))
    yield time_work("SSIM, 256x256", lambda: metrics.ssim_matlab(image, image[::-1]))


def _time_scan_orders(size: int) -> Iterator[Row]:
    for curve in list_curve_names():
        make_orders = jax.jit(functools.partial(make_scan_orders, [curve], range(4), size, size))
        yield time_work(f"{curve} orders, {size}x{size}", make_orders, repeats=3)


def time_host_work(smoke: bool) -> Iterator[Row]:
    """Yields timings of the work that the host does beside the network, on generated images."""
    height, width = (200, 300) if smoke else (3000, 5328)
    with tempfile.TemporaryDirectory() as directory:
        data = _write_dataset(Path(directory), height, width)
        yield from _time_patch_sampling(data, height, width)
        yield from _measure_input_wait(data, run_seconds=0 if smoke else 10)
        yield from _time_checkpoints(Path(directory), "demo" if smoke else "sidd")
    yield from _time_metrics()
    yield from _time_scan_orders(8 if smoke else 2000)
