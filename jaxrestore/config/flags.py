"""Parses command-line flags into overrides, which are validated as in `BaseConfig.changed`.

Flags that select a registered component are applied first, because they determine which other
flags exist. tyro then parses the remaining arguments into an unvalidated copy of the config.
"""

import dataclasses
import itertools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tyro

from jaxrestore.config.base import (
    BaseConfig,
    apply_overrides,
    find_config_class,
    get_field_annotations,
    strip_metadata,
)
from jaxrestore.config.registry import Component
from jaxrestore.errors import InputError, require

type FieldValues = dict[str, Any]

END_OF_FLAGS = "--"


class ParsedFlags[T](NamedTuple):
    """A config, and the dotted keys that flags set, such as "model.in_channels"."""

    config: T
    flag_keys: frozenset[str]


class _Field(NamedTuple):
    annotation: Any
    value: Any


def split_at_end_of_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments before "--", and the rest including "--"."""
    index = argv.index(END_OF_FLAGS) if END_OF_FLAGS in argv else len(argv)
    return list(argv[:index]), list(argv[index:])


def _is_config_tuple(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], BaseConfig)


def _iterate_fields(
    config_class: type, values: FieldValues, prefix: str = ""
) -> Iterator[tuple[str, _Field]]:
    """Yields every field at any depth, with its dotted key."""
    for name, value in values.items():
        key = prefix + name
        yield key, _Field(get_field_annotations(config_class)[name], value)
        if isinstance(value, BaseConfig):
            yield from _iterate_fields(type(value), vars(value), f"{key}.")
        elif _is_config_tuple(value):
            for index, item in enumerate(value):
                yield from _iterate_fields(type(item), vars(item), f"{key}.{index}.")


def _get_leaf_values(config_class: type, values: FieldValues) -> FieldValues:
    return {
        key: field.value
        for key, field in _iterate_fields(config_class, values)
        if not (isinstance(field.value, BaseConfig) or _is_config_tuple(field.value))
    }


def _find_registry(annotation: Any) -> type[Component] | None:
    config_class = find_config_class(annotation)
    return config_class if config_class and issubclass(config_class, Component) else None


def _convert_flag_to_key(flag: str) -> str:
    return flag.partition("=")[0].removeprefix("--").replace("-", "_")


def _resolve_key(flag: str, fields: dict[str, _Field]) -> str | None:
    """Returns the key that `--a.b-c`, `--a.b_c=value` or `--a.no-b-c` sets, or None."""
    key = _convert_flag_to_key(flag)
    parent, separator, name = key.rpartition(".")
    key_without_negation = parent + separator + name.removeprefix("no_")
    return next((match for match in (key, key_without_negation) if match in fields), None)


def _collect_flag_keys(flags: Sequence[str], fields: dict[str, _Field]) -> frozenset[str]:
    """Returns the keys that `flags` set. Only a field with an append action may be set twice."""
    flag_by_key: dict[str, str] = {}
    for flag in flags:
        key = _resolve_key(flag, fields)
        if key is None:  # tyro reports unknown flags.
            continue
        annotation = fields[key].annotation
        if key in flag_by_key and tyro.conf.UseAppendAction not in typing.get_args(annotation):
            flag_name = f"--{key.replace('_', '-')}"
            is_tuple = typing.get_origin(strip_metadata(annotation)) is tuple
            remedy = ", followed by all of its values" if is_tuple else ""
            raise InputError(
                f"{flag_name} is given more than once ({flag_by_key[key]} and {flag});"
                f" pass it once{remedy}"
            )
        flag_by_key[key] = flag
    return frozenset(flag_by_key)


def _pop_flag_values(arguments: list[str], flag: str) -> list[str]:
    """Removes `flag` and its values from `arguments`, and returns the values."""
    index = arguments.index(flag)
    del arguments[index]
    if "=" in flag:
        return [flag.partition("=")[2]]
    values = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments[index:]))
    del arguments[index : index + len(values)]
    return values


def _select_components(
    config_class: type, values: FieldValues, flags: Sequence[str], argv: Sequence[str]
) -> tuple[FieldValues, list[str]]:
    """Applies flags such as `--model NAME`. Returns the new values and the other arguments."""
    remaining = list(argv)
    # A component is selected before the components in its fields.
    for flag in sorted(flags, key=lambda flag: _convert_flag_to_key(flag).count(".")):
        fields = dict(_iterate_fields(config_class, values))
        key = _convert_flag_to_key(flag)
        registry = _find_registry(fields[key].annotation) if key in fields else None
        if registry is None:
            continue
        annotation, current = fields[key]
        names = _pop_flag_values(remaining, flag)
        may_be_empty = typing.get_origin(strip_metadata(annotation)) is tuple
        require(names or may_be_empty, f"{flag} needs a name: {', '.join(registry.names())}")
        # Selecting a component that the config already has preserves its fields.
        current_by_name = {
            component.kind: component
            for component in (current if isinstance(current, tuple) else [current])
            if isinstance(component, Component)
        }
        selected = [current_by_name.get(name, name) for name in names]
        value = registry.convert_field(
            selected[0] if len(selected) == 1 else selected, annotation, key
        )
        values = values | apply_overrides(values, {key: value})
    return values, remaining


def _make_unvalidated_copy(config_class: type, values: FieldValues) -> Any:
    """Returns an instance of a subclass that skips validation and has concrete component types."""
    values = dict(values)
    concrete_fields: list[tuple[str, Any, Any]] = []
    for name, value in values.items():
        annotation: Any
        if isinstance(value, BaseConfig):
            values[name] = _make_unvalidated_copy(type(value), vars(value))
            annotation = type(values[name])
        elif _is_config_tuple(value):
            values[name] = tuple(_make_unvalidated_copy(type(item), vars(item)) for item in value)
            annotation = tuple[*map(type, values[name])]  # type: ignore[misc]
        elif _find_registry(get_field_annotations(config_class)[name]):
            annotation = str if isinstance(value, str) else tuple[str, ...]
        else:
            continue
        field = dataclasses.field(default=values[name], kw_only=True)
        concrete_fields.append((name, annotation, field))
    # A class without a docstring has its signature as one, which --help should not print.
    docstring = config_class.__doc__ or ""
    is_signature = docstring.startswith(f"{config_class.__name__}(")
    subclass: Any = dataclasses.make_dataclass(
        config_class.__name__,
        concrete_fields,
        bases=(config_class,),
        frozen=True,
        namespace={"__doc__": None if is_signature else docstring},
    )
    subclass.__post_init__ = lambda _: None
    return subclass(**values)


def _format_registry_help(fields: dict[str, _Field]) -> str:
    return "".join(
        f"\n--{key.replace('_', '-')} NAME: {', '.join(registry.names()) or 'from a plugin'}"
        for key, field in fields.items()
        if (registry := _find_registry(field.annotation))
    )


def parse_flags[T: BaseConfig](
    base: T | type[T], argv: Sequence[str], program: str, description: str
) -> ParsedFlags[T]:
    """Applies command-line arguments to a config.

    Args:
        base: The config to override, or a config class, whose fields without a default become
            required arguments.
        argv: The arguments, without the program's name.
        program: The program's name in the usage line.
        description: The text above the list of flags in `--help`.

    Raises:
        InputError: If a value is invalid, or a flag is repeated and its field is not annotated
            with `tyro.conf.UseAppendAction`.
        SystemExit: From tyro, for `--help` and for a usage error.
    """
    if isinstance(base, type):
        config_class = base
        base_values = {
            field.name: tyro.MISSING if field.default is dataclasses.MISSING else field.default
            for field in dataclasses.fields(base)
        }
    else:
        config_class, base_values = type(base), vars(base)
    flags = [word for word in split_at_end_of_flags(argv)[0] if word.startswith("--")]
    values, remaining = _select_components(config_class, base_values, flags, argv)
    fields = dict(_iterate_fields(config_class, values))
    flag_keys = _collect_flag_keys(flags, fields)
    defaults = _make_unvalidated_copy(config_class, values)
    parsed: Any = tyro.cli(
        type(defaults),
        default=defaults,
        args=remaining,
        prog=program,
        description=description + _format_registry_help(fields),
        config=(
            tyro.conf.FlagCreatePairsOff if isinstance(base, type) else tyro.conf.AvoidSubcommands,
        ),
    )
    overrides = {name: value for name, value in values.items() if value is not base_values[name]}
    # A flag that repeats the default is still an override: it takes precedence over derived ones.
    overrides |= {
        key: value
        for key, value in _get_leaf_values(config_class, vars(parsed)).items()
        if key in flag_keys or key not in fields or value != fields[key].value
    }
    if isinstance(base, type):
        return ParsedFlags(base(**apply_overrides(values, overrides)), flag_keys)
    return ParsedFlags(base.changed(overrides), flag_keys)
