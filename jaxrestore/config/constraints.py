"""Field annotations with constraints, which `BaseConfig` and `convert_value` enforce.

They compose like any other type, as in `PositiveInt | None` or `tuple[PositiveInt, ...]`.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

PositiveInt = Annotated[int, Field(gt=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]

NON_EMPTY = Field(min_length=1)
"""Metadata for a tuple, as in `Annotated[tuple[str, ...], NON_EMPTY]`."""


def _validate_ascending(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if bounds[0] > bounds[1]:
        raise ValueError("it should be (low, high) with low <= high")
    return bounds


ASCENDING = AfterValidator(_validate_ascending)
"""Metadata for a range, as in `Annotated[tuple[Fraction, Fraction], ASCENDING]`."""


def make_suffix_validator(*suffixes: str, optional: bool = False) -> AfterValidator:
    """Returns metadata for a `Path` that rejects any suffix but the lower-case `suffixes`.

    With `optional`, a path without a suffix is accepted too.
    """

    def validate_suffix(path: Path) -> Path:
        if path.suffix.lower() not in suffixes and (path.suffix or not optional):
            raise ValueError(
                f"it should end in {' or '.join(suffixes)}, to match the format that is written"
            )
        return path

    return AfterValidator(validate_suffix)


JsonPath = Annotated[Path, make_suffix_validator(".json", optional=True)]
CsvPath = Annotated[Path, make_suffix_validator(".csv", optional=True)]
SafetensorsPath = Annotated[Path, make_suffix_validator(".safetensors")]
