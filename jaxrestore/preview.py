"""Compare models and strengths on a crop of one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from pydantic import Field

from jaxrestore import cli
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import NON_EMPTY, Fraction, NonNegativeInt, make_suffix_validator
from jaxrestore.errors import require
from jaxrestore.io.path_checks import check_output_paths

_DEFAULT_MODELS = ("denoise-small", "deblur", "upscale-x2", "dehaze", "underwater")
_SUFFIX = ".preview.png"


@dataclass(frozen=True)
class Options(BaseConfig):
    """Write a labelled sheet of a 100% crop, with a row per model and a column per strength."""

    image: tyro.conf.Positional[Path]
    """An image file that `restore` reads."""
    output: Annotated[Path, make_suffix_validator(".png")] | None = None
    """The sheet. By default NAME.preview.png in the current directory."""
    model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """As for `restore`; repeat it for more rows. By default a bundled model for each task."""
    strength: Annotated[tuple[Fraction, ...], NON_EMPTY] = (0.5, 1.0)
    """The strengths to show after the input."""
    center: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The x and y of the crop's centre, in pixels. By default the centre of the image."""
    size: Annotated[int, Field(ge=64, le=1024)] = 320
    """The width and height of each panel."""
    overwrite: bool = False
    """Replace an existing output. An earlier NAME.preview.png is always replaced."""


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore preview`."""
    options = cli.parse_options(Options, argv, "preview")
    output = options.output or Path(options.image.name + _SUFFIX)
    check_output_paths([output], [options.image])
    require(
        options.overwrite or output.name.endswith(_SUFFIX) or not output.exists(),
        f"{output} exists; pass --overwrite to replace it",
    )
    from jaxrestore.inference.preview_sheet import write_preview_sheet

    models = options.model or _DEFAULT_MODELS
    write_preview_sheet(
        options.image, output, models, options.strength, options.center, options.size
    )
    print(f"Wrote {output}")


if __name__ == "__main__":
    cli.run_command(main)
