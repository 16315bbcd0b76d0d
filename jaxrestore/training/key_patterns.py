"""Converts between sets of state dict keys and the patterns that select them."""

import fnmatch
import itertools
from collections.abc import Collection, Sequence

from jaxrestore.errors import InputError, format_suggestion

_NEGATION = "!"


def _list_prefixes(key: str) -> list[str]:
    """Returns ["a", "a.b", "a.b.c"] for "a.b.c"."""
    return list(itertools.accumulate(key.split("."), "{}.{}".format))


def select_keys(patterns: Sequence[str], keys: Collection[str], field_name: str) -> set[str]:
    """Returns the `keys` that shell-style `patterns` select.

    A pattern selects a key if it matches the key or any module that contains it. A pattern that
    starts with "!" deselects keys that earlier patterns have selected.

    Raises:
        InputError: If a pattern matches no key, or a negated one matches no selected key. The
            message refers to `patterns` as `field_name`.
    """
    prefixes_by_key = {key: _list_prefixes(key) for key in keys}
    selected: set[str] = set()
    for pattern in patterns:
        glob = pattern.removeprefix(_NEGATION)
        matches = {
            key
            for key, prefixes in prefixes_by_key.items()
            if any(fnmatch.fnmatchcase(prefix, glob) for prefix in prefixes)
        }
        if not matches:
            names = set(itertools.chain(*prefixes_by_key.values()))
            outermost_first = sorted(names, key=lambda name: (name.count("."), name))
            raise InputError(
                f"the {field_name} pattern {pattern!r} matches no tensor of the model;"
                f" {format_suggestion(glob, outermost_first)}"
            )
        if glob == pattern:
            selected |= matches
        elif selected & matches:
            selected -= matches
        else:
            raise InputError(
                f"the {field_name} pattern {pattern!r} excludes nothing that an earlier pattern"
                f" selects; to select everything else, put '*' before it"
            )
    return selected


def format_keys(selected: Collection[str], keys: Collection[str]) -> str:
    """Lists `selected`, and abbreviates as "module.*" a module all of whose `keys` are selected."""
    unselected_prefixes = {
        prefix for key in set(keys).difference(selected) for prefix in _list_prefixes(key)
    }
    names = set()
    for key in selected:
        prefixes = (prefix for prefix in _list_prefixes(key) if prefix not in unselected_prefixes)
        name = next(prefixes, key)
        names.add(key if name == key else f"{name}.*")
    return ", ".join(sorted(names))
