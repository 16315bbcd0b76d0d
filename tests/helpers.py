"""Paths, images and subprocess helpers that tests of several packages share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from jaxrestore.imaging.conversion import to_float
from jaxrestore.io import image_reader, image_writer

REPOSITORY_ROOT = Path(__file__).parent.parent
STORED_DIRECTORY = Path(__file__).parent / "stored"
FIXTURE_IMAGES = Path(__file__).parent / "fixtures" / "images"
PHOTO_PATH = REPOSITORY_ROOT / "configs" / "photos" / "validation" / "chelsea.webp"
OPTIMIZED_XLA_ENV = {"XLA_FLAGS": ""}


def make_random_image(height, width, seed=0, channels=3, dtype=np.uint8):
    return np.random.default_rng(seed).integers(
        0, np.iinfo(dtype).max, (height, width, channels), dtype, True
    )


def add_noise(image, sigma=25 / 255):
    noise = np.random.default_rng(0).normal(0, sigma, image.shape)
    return to_float(image) + noise.astype(np.float32)


def read_fixture_image(name):
    return image_reader.read_image(FIXTURE_IMAGES / name).pixels


def save_image(path, pixels):
    image_writer.write_image(Path(path), pixels)
    return Path(path)


def start_module(module, *args, env=None, **options):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, args)],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **{"cwd": REPOSITORY_ROOT} | options,
    )


def wait_for_process(process, exit_code=0, timeout=600):
    """Waits for the process, checks its exit code, and returns what it printed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == exit_code, output
    assert "Traceback" not in output, output
    return output


def run_module(module, *args, exit_code=0, **options):
    return wait_for_process(start_module(module, *args, **options), exit_code)


def read_metric_rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
