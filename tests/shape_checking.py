"""Checks the shape annotations of jaxscan and the models on every call that the tests make."""

import functools
import re
import typing
from pathlib import Path

import beartype
import jax
import jaxtyping
import numpy as np

# tests.helpers has this path too, but imports modules before the import hook is installed.
_REPOSITORY_ROOT = Path(__file__).parent.parent
_USES_SHAPE_ANNOTATIONS = re.compile(r"Float\[|Int\[|Features|jaxscan\.ops")


def _has_shape(hint):
    if isinstance(hint, typing.TypeAliasType):
        return _has_shape(hint.__value__)
    is_array = isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    return is_array or any(map(_has_shape, typing.get_args(hint)))


def _is_placeholder(x):
    """JAX fills pytrees with `object()`, and with float0 as the gradient of an integer."""
    return type(x) is object or (isinstance(x, jax.Array) and x.dtype == jax.dtypes.float0)


def _flatten_tuples(values):
    return jax.tree.leaves(values, is_leaf=lambda x: not isinstance(x, tuple))


def _allow_non_arrays(hint):
    if typing.get_origin(hint) is tuple and typing.get_args(hint)[-1] is ...:
        return tuple[_allow_non_arrays(typing.get_args(hint)[0]), ...] | None
    return hint | np.ndarray | jax.ShapeDtypeStruct | None


def add_shape_checks(function):
    """Returns `function` with checks of its JAX array arguments and results.

    NumPy arrays, `ShapeDtypeStruct`s and None pass unchecked, because kernels also receive them.
    """
    function.__annotations__ = {
        name: _allow_non_arrays(hint)
        for name, hint in function.__annotations__.items()
        if _has_shape(hint)
    }
    checked_function = beartype.beartype(function)

    @functools.wraps(function)
    def call_function(*args, **kwargs):
        if any(map(_is_placeholder, _flatten_tuples((*args, *kwargs.values())))):
            return function(*args, **kwargs)
        return checked_function(*args, **kwargs)

    return call_function


def _iterate_annotated_modules():
    packages = (_REPOSITORY_ROOT / "kernels", "jaxscan"), (_REPOSITORY_ROOT, "jaxrestore/models")
    for base, package in packages:
        for path in (base / package).rglob("[!_]*.py"):
            source = path.read_text()
            # numba cannot compile a wrapped function.
            if _USES_SHAPE_ANNOTATIONS.search(source) and "cpu.vector" not in source:
                yield ".".join(path.relative_to(base).with_suffix("").parts)


def install_shape_checks():
    """Installs the import hook. It applies only to modules that are imported afterwards."""
    jaxtyping.install_import_hook(
        list(_iterate_annotated_modules()), "tests.shape_checking.add_shape_checks"
    )
