"""The benchmark's `commands` part, which runs each command in a new process, as a user does."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from experiments.benchmarks import Row
from experiments.benchmarks.cpu.common import make_noisy_image
from jaxrestore import models
from jaxrestore.analysis.measure import summarize_timings
from jaxrestore.config import load_config
from jaxrestore.io import image_writer
from jaxrestore.weights.serialization import Weights


class Command(NamedTuple):
    """A command line to time."""

    arguments: str
    """The arguments of `jaxrestore`. It runs in an empty subdirectory of the input directory."""
    repeats: int = 3
    """The number of runs with filled caches."""
    stop_file: str | None = None
    """The run is stopped as soon as this file is not empty."""
    python_arguments: tuple[str, ...] = ("-m", "jaxrestore")


class CommandCost(NamedTuple):
    """The wall-clock time and the peak resident memory of one run."""

    seconds: float
    peak_bytes: int


_IMAGE_SIZES_BY_DIRECTORY = {
    "small": [(300, 451)],
    "medium": [(1265, 1897)],
    "large": [(4000, 6000)],
    "mixed_sizes": [(200 + 7 * index, 420 - 5 * index) for index in range(40)],
    "same_size": [(321, 481)] * 24,
    "frames": [(720, 1280)] * 40,
    "sharp": [(720, 1280)] * 40,
}
_WEIGHTS_CONFIG_NAMES = ("sidd", "uieb")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR")
_POLL_SECONDS = 0.01

_BARE_JAX = Command("", python_arguments=("-c", "import jax; jax.jit(lambda x: x + 1)(1.0)"))
_SMOKE_COMMAND = Command("restore ../small --output out", repeats=1)
_COMMANDS = [
    Command("restore --help"),
    *(Command(f"restore ../{name} --output out") for name in ("small", "medium", "mixed_sizes")),
    Command("restore ../large --output out", repeats=1),
    Command("restore ../frames --output out --model ../uieb.safetensors"),
    Command("restore ../dive.mp4 --output out --model underwater"),
    Command("evaluate --model denoise-small --benchmark gaussian --sigma 25 --data ../same_size"),
    Command("evaluate --model identity --benchmark gopro --inputs ../frames --targets ../sharp"),
    Command("convert ../sidd.safetensors out.safetensors"),
    Command("profile --config sidd"),
    Command("erf --model ../sidd.safetensors --data ../same_size --images 8 --output out.png"),
    Command("train --config demo"),
    Command(
        "train --config sidd --batch 1 --crop 128 --data.inputs ../frames --data.targets ../sharp",
        stop_file="runs/sidd/metrics.jsonl",
    ),
]


def _write_panning_video(path: Path) -> None:
    import av

    height, width, frame_count, frame_rate, pixels_per_frame = 1080, 1920, 150, 30, 4
    pan_distance = pixels_per_frame * frame_count
    scene = make_noisy_image(height, width + pan_distance)
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", frame_rate, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for left in range(0, pan_distance, pixels_per_frame):
            frame = av.VideoFrame.from_ndarray(scene[:, left : left + width].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _write_inputs(directory: Path, commands: list[Command]) -> None:
    """Writes the images, video and weights that `commands` refer to."""
    arguments = {argument for command in commands for argument in command.arguments.split()}
    for name, sizes in _IMAGE_SIZES_BY_DIRECTORY.items():
        if f"../{name}" in arguments:
            for index, size in enumerate(sizes):
                image_writer.write_image(directory / name / f"{index}.png", make_noisy_image(*size))
    if "../dive.mp4" in arguments:
        _write_panning_video(directory / "dive.mp4")
    for name in _WEIGHTS_CONFIG_NAMES:
        if f"../{name}.safetensors" in arguments:
            model_config = load_config(name).model
            variables = models.build(model_config).initial_variables(jax.random.key(0))
            Weights(model_config, variables).save(directory / f"{name}.safetensors")


def measure_command(command: Command, input_directory: Path, cache_directory: str) -> CommandCost:
    """Runs `command` once below `input_directory`, with all caches in `cache_directory`.

    Memory is sampled, because the kernel's `ru_maxrss` would include this process's at the fork.

    Raises:
        subprocess.SubprocessError: If the command exits with an error.
    """
    environment = os.environ | dict.fromkeys(_CACHE_VARIABLES, cache_directory)
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    argv = [sys.executable, *command.python_arguments, *command.arguments.split()]
    with (
        tempfile.TemporaryDirectory(dir=input_directory) as directory,
        tempfile.TemporaryFile("w+") as log,
    ):
        stop_path = Path(directory, command.stop_file) if command.stop_file else None
        peak_bytes, start_time = 0, time.perf_counter()
        with psutil.Popen(argv, cwd=directory, env=environment, stdout=log, stderr=log) as process:
            while process.poll() is None:
                if stop_path and stop_path.exists() and stop_path.stat().st_size:
                    break
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                time.sleep(_POLL_SECONDS)
            seconds, exit_code = time.perf_counter() - start_time, process.returncode
            if exit_code is None:
                process.kill()
        if exit_code:
            log.seek(0)
            raise subprocess.SubprocessError(
                f"jaxrestore {command.arguments} exited with code {exit_code}, expected 0:\n"
                f"{log.read()}"
            )
    return CommandCost(seconds, peak_bytes)


def time_commands(smoke: bool) -> Iterator[Row]:
    """Yields each command's time with empty caches (`first`), and its cost with filled caches.

    `relative_to_bare_jax` is the median ratio to a minimal JAX process that follows each run.
    """
    commands = [_SMOKE_COMMAND] if smoke else _COMMANDS
    with tempfile.TemporaryDirectory() as input_directory:
        _write_inputs(Path(input_directory), commands)
        for command in commands:
            with tempfile.TemporaryDirectory() as cache_directory:
                cold_run, _, *runs = (
                    measure_command(item, Path(input_directory), cache_directory)
                    for item in (command, _BARE_JAX) * (1 + command.repeats)
                )
            warm_runs, bare_runs = runs[::2], runs[1::2]
            ratios = [a.seconds / b.seconds for a, b in zip(warm_runs, bare_runs, strict=True)]
            yield {
                "command": command.arguments,
                "first": cold_run.seconds,
                **summarize_timings([run.seconds for run in warm_runs]),
                "relative_to_bare_jax": statistics.median(ratios),
                "peak_bytes": max(run.peak_bytes for run in warm_runs),
            }
