"""Draw effective receptive fields, or the scan orders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

from jaxrestore import cli
from jaxrestore.config import Source
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.constraints import PositiveInt, make_suffix_validator
from jaxrestore.errors import require
from jaxrestore.io.path_checks import check_output_paths


@dataclass(frozen=True)
class Options(BaseConfig):
    """Draw the centre output pixel's gradient at each input pixel, or draw the scan orders."""

    output: Annotated[Path, make_suffix_validator(".png", ".pdf", ".svg")]
    """The .png, .pdf or .svg file to write."""
    model: tuple[str, ...] = ()
    """The models to draw, each in its own panel."""
    data: Path | None = None
    """A directory of images, or a paired dataset. The gradient is averaged over its inputs."""
    size: PositiveInt = 128
    """The height and width of the patch that is cropped from the centre of each image."""
    images: PositiveInt = 100
    """The maximum number of images."""
    orders: bool = False
    """Draw the scan orders instead."""

    def check(self) -> None:
        require(
            self.orders or (self.model and self.data),
            "--model and --data are required unless --orders is given, got"
            f" model={list(self.model)} and data={self.data}",
        )


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore erf`, which writes the figure `--output`."""
    options = cli.parse_options(Options, argv, "erf")
    from jaxrestore.analysis import receptive_field
    from jaxrestore.data.datasets import iterate_source_files
    from jaxrestore.weights.locate import load_weights, resolve_weights_path

    dataset_files = iterate_source_files(Source(options.data), is_paired=True)
    check_output_paths(
        [options.output], chain(map(resolve_weights_path, options.model), dataset_files)
    )

    if options.orders or not options.data:
        receptive_field.draw_scan_orders(options.output)
        return
    fields_by_model = {}
    for name in options.model:
        weights = load_weights(name)
        channels = weights.config.in_channels
        patches = receptive_field.load_center_patches(
            options.data, options.size, options.images, channels
        )
        fields_by_model[name] = receptive_field.compute_receptive_field(weights, patches)
    receptive_field.draw_receptive_fields(fields_by_model, options.output)


if __name__ == "__main__":
    cli.run_command(main)
