"""A job that compares `jaxrestore restore` on the default device with its float32 CPU output."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from experiments import VALIDATION_PHOTO_PATH
from experiments.benchmarks import Row
from jaxrestore import restore
from jaxrestore.imaging.conversion import to_float
from jaxrestore.io import image_reader, image_writer

_UINT8_TO_UINT16 = 257
_SMOKE_IMAGE_SIZE = 32
_NETWORK_IR_PATTERN = "*jit__apply*"
"""Matches the StableHLO dumps of the restorer's jitted function, but not the self-checks'."""
_MIN_MSE = 1e-12
"""Keeps the PSNR of identical images finite, at 120 dB."""
_MIN_PSNR = {"default": 40, "float32": 70}
"""In dB, by precision. The default may be bfloat16."""


def _compare_images(actual_path: Path, expected_path: Path) -> Row:
    actual, expected = (
        to_float(image_reader.read_image(path).pixels) for path in (actual_path, expected_path)
    )
    mse = float(np.mean((actual - expected) ** 2))
    return {
        "psnr": -10 * math.log10(max(mse, _MIN_MSE)),
        "max_difference": float(np.abs(actual - expected).max()),
    }


def check_restore(model: str, smoke: bool) -> Iterator[Row]:
    """Yields a row for each precision. The files have 16 bits, so quantization is negligible.

    Raises:
        RuntimeError: If `restore` fails on either device.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        input_path, cpu_output_path = directory / "input.png", directory / "cpu.png"
        pixels = image_reader.read_image(VALIDATION_PHOTO_PATH).pixels
        if smoke:
            pixels = pixels[:_SMOKE_IMAGE_SIZE, :_SMOKE_IMAGE_SIZE]
        image_writer.write_image(input_path, pixels.astype(np.uint16) * _UINT8_TO_UINT16)
        arguments = [str(input_path), "--model", model]
        cpu_command = [sys.executable, "-m", "jaxrestore.restore", *arguments]
        cpu_command += ["--output", str(cpu_output_path), "--precision", "float32"]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        with subprocess.Popen(cpu_command, env=environment, stdin=subprocess.DEVNULL) as cpu_run:
            kernel_calls = 0
            for precision, min_psnr in _MIN_PSNR.items():
                output_path, ir_directory = directory / f"{precision}.png", directory / precision
                jax.config.update("jax_dump_ir_to", str(ir_directory))
                flags = ["--output", str(output_path)]
                flags += [] if precision == "default" else ["--precision", precision]
                if exit_code := restore.main([*arguments, *flags]) or cpu_run.wait():
                    raise RuntimeError(
                        f"restore --model {model} exited with code {exit_code}, expected 0;"
                        " see the job's output"
                    )
                # If the default is float32, the second run reuses the program and dumps nothing.
                if ir_paths := list(ir_directory.glob(_NETWORK_IR_PATTERN)):
                    kernel_calls = sum(
                        path.read_text().count("custom_call @mosaic_gpu") for path in ir_paths
                    )
                comparison = _compare_images(output_path, cpu_output_path)
                yield {
                    "model": model,
                    "precision": precision,
                    **comparison,
                    "program_count": len(ir_paths),
                    "kernel_calls": kernel_calls,
                    "passed": comparison["psnr"] >= min_psnr and (smoke or kernel_calls > 0),
                }
