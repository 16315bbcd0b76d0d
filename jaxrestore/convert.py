"""Convert an authors' PyTorch checkpoint to a .safetensors model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tyro

from jaxrestore import cli
from jaxrestore.config import Task
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import SafetensorsPath
from jaxrestore.errors import require
from jaxrestore.io.path_checks import check_output_paths


@dataclass(frozen=True)
class Options(BaseConfig):
    """Convert an authors' PyTorch checkpoint to a .safetensors model, without executing it.

    The result has the authors' keys and layouts, so it also loads as their state dictionary.
    """

    source: tyro.conf.Positional[str]
    """A .pth file, or any other model that `restore` accepts."""
    target: tyro.conf.Positional[SafetensorsPath]
    """The .safetensors file to write."""
    raw: bool = False
    """Read EAMamba's raw weights instead of its EMA weights."""
    task: Task | None = None
    """The model's task, which an EAMamba checkpoint does not record."""
    half: bool = False
    """Store the weights as float16, which halves the file size."""
    overwrite: bool = False
    """Replace the target if it exists."""


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore convert`."""
    options = cli.parse_options(Options, argv, "convert")
    require(
        options.overwrite or not options.target.exists(),
        f"{options.target} exists; pass --overwrite to replace it",
    )
    from jaxrestore.weights.locate import load_weights, resolve_weights_path

    check_output_paths([options.target], [resolve_weights_path(options.source)])
    weights = load_weights(options.source, ema=not options.raw)
    replace(weights, task=options.task or weights.task).save(options.target, options.half)
    print(f"Wrote {options.target}: {weights.config}")


if __name__ == "__main__":
    cli.run_command(main)
