"""List the bundled models."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass

from jaxrestore import cli
from jaxrestore.bundled import WEIGHTS_DIRECTORY
from jaxrestore.config.base import BaseConfig


@dataclass(frozen=True)
class Options(BaseConfig):
    """List the bundled models. `restore --model` takes their names."""


def main(argv: Sequence[str]) -> None:
    """Runs `jaxrestore models`."""
    cli.parse_options(Options, argv, "models")
    with (WEIGHTS_DIRECTORY / "model_cards.toml").open("rb") as file:
        model_cards = tomllib.load(file)
    for name, card in model_cards.items():
        megabytes = (WEIGHTS_DIRECTORY / f"{name}.safetensors").stat().st_size / 1e6
        print(f"{name} ({megabytes:.1f} MB)")
        print(*(f"  {field:7}{text}" for field, text in card.items()), sep="\n", end="\n\n")
