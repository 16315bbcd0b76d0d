"""Write a model as an ONNX file, or as a program that needs only JAX."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from jaxrestore import cli
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import PositiveInt, make_suffix_validator
from jaxrestore.errors import require
from jaxrestore.io.files import atomic_write
from jaxrestore.io.path_checks import check_output_paths


@dataclass(frozen=True)
class Options(BaseConfig):
    """Write a model as an ONNX file, or with jax.export for CPU, CUDA and TPU.

    The input is float32 in [0, 1], with any batch size. Its shape is (batch, channels, height,
    width) in ONNX, and (batch, height, width, channels) in a .jax file.
    """

    model: str
    """Any model that `restore` accepts."""
    output: Annotated[Path, make_suffix_validator(".onnx", ".jax", optional=True)]
    """An .onnx file, or a .jax file, which `jax.export.deserialize` reads."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The input's height and width. A .jax file requires them; in ONNX they are dynamic by
    default. A model that works at only one size is exported at that size."""
    overwrite: bool = False
    """Replace the output if it exists."""


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore export`."""
    options = cli.parse_options(Options, argv, "export")
    require(
        options.overwrite or not options.output.exists(),
        f"{options.output} exists; pass --overwrite to replace it",
    )
    is_onnx = options.output.suffix.lower() == ".onnx"
    require(
        not is_onnx or importlib.util.find_spec("onnx"),
        "ONNX export requires jaxrestore's `onnx` extra: pip install onnx, or uv run --extra onnx",
    )
    from jaxrestore.weights.locate import load_weights, resolve_weights_path

    check_output_paths([options.output], [resolve_weights_path(options.model)])
    weights = load_weights(options.model)
    if is_onnx:
        from jaxrestore.exporting.onnx_export import export_onnx, format_signature

        model = export_onnx(weights, options.size)
        content, signature = model.SerializeToString(), format_signature(model)
    else:
        from jaxrestore.exporting.jax_export import export_jax

        exported = export_jax(weights, options.size)
        content = exported.serialize()
        signature = f"{exported.in_avals[0]} to {exported.out_avals[0]}"
    with atomic_write(options.output) as temporary_path:
        temporary_path.write_bytes(content)
    print(f"Wrote {options.output}: {signature}")


if __name__ == "__main__":
    cli.run_command(main)
