"""Restore images and videos, given as files or directories."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from pydantic import Field

from jaxrestore import cli
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.compute import Precision
from jaxrestore.config.constraints import Fraction, PositiveFloat
from jaxrestore.inference.jobs import list_jobs
from jaxrestore.io.formats import OutputFormatName


@dataclass(frozen=True)
class Options(BaseConfig):
    """Restore images and videos. Existing outputs are skipped, so an interrupted run continues."""

    inputs: tyro.conf.Positional[tuple[Path, ...]]
    """Files or directories."""
    output: Path
    """A directory, in which the inputs' tree is reproduced; or for one input, a file."""
    model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """A name that `jaxrestore models` lists, a .safetensors or .pth file, a training workdir, or a
    Hugging Face owner/name; by default denoise-small. Repeat it to run several in order."""
    strength: Fraction = 1.0
    """From 0, which leaves an image unchanged, to 1, the model's full result."""
    format: Literal["same", OutputFormatName] | None = None
    """By default each file keeps its format, but a.jpg becomes a.jpg.png, which is lossless.
    With same, it stays a JPEG."""
    quality: Annotated[int, Field(ge=1, le=100)] = 95
    """The quality of JPEG and video output, from 1 to 100."""
    videos: bool = False
    """Also restore the videos in a directory that contains images."""
    overwrite: bool = False
    """Replace existing outputs."""
    ensemble: bool = False
    """Average over the eight flips and rotations: slightly better, in eight times the time."""
    side_by_side: bool = False
    """Also save each input beside its output, as NAME.comparison.png."""
    exact: bool = False
    """Run each image at its own size, as `evaluate` does. Each new size costs a compilation."""
    haze_limit: bool = True
    """Limit the dehazer's correction where little haze is measured, to preserve clear images."""
    precision: Precision | None = None
    """By default float32, or for a bundled EAMamba bfloat16 where that is faster."""
    memory: PositiveFloat | None = None
    """The GiB that the network may use; a larger image is tiled. By default 2 on a CPU."""


def main(argv: Sequence[str]) -> int:
    """Runs `jaxrestore restore`, and returns 1 if any file failed."""
    options = cli.parse_options(Options, argv, "restore")
    job_list = list_jobs(
        options.inputs,
        options.output,
        options.format,
        overwrite=options.overwrite,
        include_videos=options.videos,
        side_by_side=options.side_by_side,
    )
    from jaxrestore.inference.batch import restore_files
    from jaxrestore.inference.image_file import RestoreOptions
    from jaxrestore.inference.restorer import DEFAULT_MODEL, load

    memory = options.memory and options.memory * 2**30
    models = options.model or (DEFAULT_MODEL,)
    restorer = load(
        models,
        precision=options.precision,
        memory=memory,
        exact=options.exact,
        haze_limit=options.haze_limit,
        progress=True,
    )
    file_options = RestoreOptions(
        options.overwrite, options.ensemble, options.side_by_side, options.quality, options.strength
    )
    return 1 if restore_files(restorer, job_list, file_options) else 0


if __name__ == "__main__":
    cli.run_command(main)
