"""The base class of configs: frozen dataclasses whose fields pydantic validates and converts."""

import dataclasses
import functools
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic_core import core_schema

from jaxrestore.errors import InputError, format_suggestion, require


@dataclasses.dataclass(frozen=True)
class BaseConfig:
    """A config that converts each field to its annotated type, and then calls `check`.

    Constraints on one field belong in its annotation (see `constraints`), and constraints between
    fields in `check`. Construction raises `InputError` if either is violated.
    """

    def __init_subclass__(cls) -> None:
        if "__post_init__" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.__post_init__ would skip validation; define check(self) instead"
            )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                self._set_frozen_field(field.name, self._convert_field(field.name, value))
        self.check()

    def _set_frozen_field(self, name: str, value: object) -> None:
        """Sets a frozen field. Call it only during construction."""
        object.__setattr__(self, name, value)

    def _convert_field(self, name: str, value: object) -> Any:
        annotation = get_field_annotations(type(self))[name]
        return (find_config_class(annotation) or BaseConfig).convert_field(value, annotation, name)

    @classmethod
    def convert_field(cls, value: object, annotation: Any, name: str) -> Any:
        """Converts `value` for the field `name`, whose `annotation` contains this class."""
        return convert_value(value, annotation, name)

    def check(self) -> None:
        """Raises `InputError` for an invalid combination of fields. Subclasses override it."""

    def get_derived_overrides(self, changes: Mapping[str, Any]) -> dict[str, object]:
        """Returns the overrides that follow from `changes`. Explicit ones take precedence."""
        return {}

    def changed(self, changes: Mapping[str, object]) -> Self:
        """Returns a validated copy with overrides applied.

        Args:
            changes: New values by dotted key, such as `{"model.block.mixer": "ffn"}`.

        Raises:
            InputError: If a key is unknown or a value is invalid.
        """
        _require_known_fields(type(self), [key.partition(".")[0] for key in changes])
        explicit = {
            key: value if "." in key else self._convert_field(key, value)
            for key, value in changes.items()
        }
        derived = {
            key: value
            for key, value in self.get_derived_overrides(explicit).items()
            if not _is_overridden(key, explicit)
        }
        return dataclasses.replace(self, **apply_overrides(vars(self), derived | explicit))

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields as nested dictionaries and lists, which `parse` accepts."""
        return {
            field.name: serialize_value(getattr(self, field.name))
            for field in dataclasses.fields(self)
        }

    @classmethod
    def parse(cls, value: object) -> Self:
        """Returns `value` if it is an instance, or else builds one from a mapping of fields."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise InputError(f"expected a {cls.__name__}, got {value!r}")
        return cls.from_dict(value)

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> Self:
        """Builds an instance, and raises `InputError` for an unknown or a missing field."""
        _require_known_fields(cls, values)
        for field in dataclasses.fields(cls):
            has_default = {field.default, field.default_factory} != {dataclasses.MISSING}
            require(
                has_default or field.name in values,
                f"{cls.__name__} requires the field {field.name}, got only {list(values)}",
            )
        return cls(**values)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)


def serialize_value(value: Any) -> Any:
    """Returns `value` with its dataclasses converted to dictionaries and its tuples to lists."""
    if isinstance(value, BaseConfig):
        return value.as_dict()
    if isinstance(value, tuple):
        return [serialize_value(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value


get_field_annotations: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)
"""Returns the evaluated annotation of each field of a class, with its `Annotated` metadata."""


def strip_metadata(annotation: Any) -> Any:
    """Returns `T` for `Annotated[T, ...]`, and any other annotation unchanged."""
    is_annotated = typing.get_origin(annotation) is Annotated
    return typing.get_args(annotation)[0] if is_annotated else annotation


def find_config_class(annotation: Any) -> type[BaseConfig] | None:
    """Returns the first subclass of `BaseConfig` in `annotation`, at any depth, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseConfig):
        return annotation
    return next(filter(None, map(find_config_class, typing.get_args(annotation))), None)


@functools.cache
def _make_type_adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    # pydantic rejects `config` for a bare dataclass, so the type is wrapped in a 1-tuple.
    return pydantic.TypeAdapter(tuple[annotation], config={"allow_inf_nan": False})


def _describe_expectation(error: pydantic.ValidationError) -> str:
    """Returns what the value, or its first invalid item, should be. A union has alternatives."""
    reasons_by_subject: dict[str, list[str]] = {}
    for detail in error.errors():
        # The first location is the index into the wrapping 1-tuple.
        indices = [location for location in detail["loc"][1:] if isinstance(location, int)]
        subject = f"item {indices[0]}" if indices and detail["type"] != "missing" else "it"
        reason = detail["msg"].removeprefix("Value error, ").replace(" after validation", "")
        reason = reason.replace("Field required", "it should have more items")
        for pydantic_subject in ("Input should", "Tuple should"):
            reason = reason.replace(pydantic_subject, f"{subject} should")
        reasons_by_subject.setdefault(subject, []).append(reason)
    return " or ".join(dict.fromkeys(next(iter(reasons_by_subject.values()))))


def convert_value(value: object, annotation: Any, name: str) -> Any:
    """Validates `value` against `annotation`, and returns it converted to that type.

    Raises:
        InputError: With the parameter's `name`, the value and what was expected.
    """
    value = Path(value) if isinstance(value, os.PathLike) else value
    try:
        (converted,) = _make_type_adapter(annotation).validate_python((value,))
    except pydantic.ValidationError as error:
        received = str(value) if isinstance(value, Path) else value
        raise InputError(f"{name} cannot be {received!r}: {_describe_expectation(error)}") from None
    # An int stays one in a float field, because JAX computes x**2 and x**2.0 differently.
    return value if type(value) is int and strip_metadata(annotation) is float else converted


def _require_known_fields(config_class: type[BaseConfig], names: Iterable[str]) -> None:
    field_names = [field.name for field in dataclasses.fields(config_class)]
    for name in names:
        if name not in field_names:
            suggestion = format_suggestion(name, field_names)
            raise InputError(f"{config_class.__name__} has no field {name}; {suggestion}")


def _is_overridden(key: str, overrides: Mapping[str, object]) -> bool:
    """Returns whether `overrides` has `key` or one of its ancestors."""
    return any(f"{key}.".startswith(f"{override_key}.") for override_key in overrides)


def _apply_nested_overrides(container: Any, overrides: Mapping[str, object]) -> Any:
    if isinstance(container, tuple):
        items = {str(index): item for index, item in enumerate(container)}
        for key in overrides:
            index = key.partition(".")[0]
            require(index in items, f"there is no item {index} in a tuple of length {len(items)}")
        return tuple((items | apply_overrides(items, overrides)).values())
    require(isinstance(container, BaseConfig), f"{container!r} has no field {min(overrides)}")
    return container.changed(overrides)


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Returns the new value of each entry of `values` that a dotted key of `overrides` affects.

    An override of an entry ("model") is applied before those of its fields ("model.width").
    """
    updated = {}
    for name in dict.fromkeys(key.partition(".")[0] for key in overrides):
        prefix = f"{name}."
        nested_overrides = {
            key.removeprefix(prefix): value
            for key, value in overrides.items()
            if key.startswith(prefix)
        }
        value = overrides.get(name, values.get(name))
        if nested_overrides:
            value = _apply_nested_overrides(value, nested_overrides)
        updated[name] = value
    return updated
