"""Registries of configs that are selected by name, and that plugins can extend."""

import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

from jaxrestore.config.base import BaseConfig, strip_metadata
from jaxrestore.errors import InputError, format_suggestion, require

_ENTRIES: dict[tuple[str, str], type["Component"]] = {}
"""The registered classes, by (registry, name)."""


@dataclasses.dataclass(frozen=True)
class Component(BaseConfig):
    """A component. Each direct subclass defines a registry, whose entries are its subclasses."""

    registry_name: ClassVar[str]
    """The registry's name, which error messages use, such as "loss"."""
    default_kind: ClassVar[str | None] = None
    """The name of the default entry, which is serialized without "kind"."""
    reserved_names: ClassVar[tuple[str, ...]] = ()
    """Names that cannot be registered."""
    kind: ClassVar[str]
    """The name under which this class is registered."""

    def _convert_field(self, name: str, value: object) -> Any:
        converted = super()._convert_field(name, value)
        # A component is a static argument of jitted functions.
        require(
            isinstance(converted, Hashable),
            f"{type(self).__name__}.{name} must be hashable, got a {type(converted).__name__};"
            " declare a tuple",
        )
        return converted

    @classmethod
    def names(cls) -> list[str]:
        """Returns the names in this registry, in the order of their registration."""
        return [name for registry, name in _ENTRIES if registry == cls.registry_name]

    @classmethod
    def parse(cls, value: object) -> Self:
        """Accepts an instance, a registered name, or a mapping with the name under "kind"."""
        if isinstance(value, cls):
            require(
                "kind" in vars(type(value)),
                f"{type(value).__name__} needs a name: decorate it with @register(NAME)",
            )
            return value
        fields = {"kind": value} if isinstance(value, str) else value
        if not isinstance(fields, Mapping):
            raise InputError(f"expected a {cls.registry_name} or its name, got {value!r}")
        name = str(fields.get("kind", cls.default_kind))
        if name not in cls.names():
            raise InputError(format_unknown_name(cls.registry_name, name, cls.names()))
        entry: Any = _ENTRIES[cls.registry_name, name]
        return entry.from_dict({key: fields[key] for key in fields if key != "kind"})

    @classmethod
    def convert_field(cls, value: object, annotation: Any, name: str) -> Any:
        """Converts `value` to a component or a tuple of them, as `annotation` allows.

        A name stays a string if the annotation allows one and the entry adds no fields to record.
        """
        annotation = strip_metadata(annotation)
        allowed_types = (annotation, *typing.get_args(annotation))
        allows_tuple = any(typing.get_origin(allowed) is tuple for allowed in allowed_types)
        if allows_tuple and isinstance(value, list | tuple):
            return tuple(map(cls.parse, value))
        component = cls.parse(value)
        if typing.get_origin(annotation) is tuple:
            return (component,)
        adds_fields = len(dataclasses.fields(component)) > len(dataclasses.fields(cls))
        if isinstance(value, str) and str in allowed_types and not adds_fields:
            return value
        return component

    @classmethod
    def parse_list(cls, choice: "str | Self | tuple[str | Self, ...]") -> list[Self]:
        """Returns the components of a field that holds one or several, by name or as instances."""
        return [cls.parse(item) for item in (choice if isinstance(choice, tuple) else (choice,))]

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | ({} if self.kind == self.default_kind else {"kind": self.kind})


def format_unknown_name(family: str, name: str, known: list[str]) -> str:
    """Returns the error message for a `name` that is not among a registry's `known` names."""
    hint = f" ({format_suggestion(name, known)})" if known else ""
    return f"there is no {family} {name!r}{hint}; if a file registers it, pass --plugin FILE"


def _get_source_file(entry: type) -> str | None:
    return getattr(sys.modules.get(entry.__module__), "__file__", None)


@dataclass_transform(frozen_default=True)
def register[T: Component](name: str) -> Callable[[type[T]], type[T]]:
    """Returns a decorator that makes a class a frozen dataclass and registers it.

    Args:
        name: The lower-case identifier that selects the class in flags, configs and stored files.

    Raises:
        InputError: If `name` is invalid, reserved, or registered by another file.
    """
    require(
        isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name),
        f'register expects a lower-case name, as in @register("my_loss"), got {name!r}',
    )

    def register_class(entry: type[T]) -> type[T]:
        require(
            inspect.isclass(entry) and issubclass(entry, Component),
            f"{name} must be a subclass of a class in jaxrestore.plugins, got {entry!r}",
        )
        existing_entry = _ENTRIES.get((entry.registry_name, name), entry)
        # A file can be executed twice, as a config and as a plugin, and so can a notebook cell.
        is_same_file = _get_source_file(existing_entry) == _get_source_file(entry)
        require(
            name not in entry.reserved_names and is_same_file,
            f"the {entry.registry_name} name {name!r} is taken; choose another",
        )
        if "__dataclass_fields__" not in vars(entry):
            entry = dataclasses.dataclass(frozen=True)(entry)
        require(
            "kind" not in (field.name for field in dataclasses.fields(entry)),
            f"{entry.__name__} cannot have a field named kind, which holds its registered name",
        )
        entry.kind = name
        _ENTRIES[entry.registry_name, name] = entry
        return entry

    return register_class
