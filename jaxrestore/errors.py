"""The error that commands print without a traceback."""

import difflib
from collections.abc import Collection

_MAX_LISTED_NAMES = 20


class InputError(ValueError):
    """An argument or file cannot be used. The message names it and says what was expected."""


def require(condition: object, message: str) -> None:
    """Raises InputError with `message` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def format_suggestion(name: str, known: Collection[str]) -> str:
    """Returns the end of a message about an unknown `name`: the closest of `known`, or a list."""
    if matches := difflib.get_close_matches(name, known, 1):
        return f"did you mean {matches[0]}?"
    if not known:
        return "there are none"
    ellipsis = "..." if len(known) > _MAX_LISTED_NAMES else ""
    return f"choose from {', '.join(list(known)[:_MAX_LISTED_NAMES])}{ellipsis}"
