"""Calls Python functions from compiled JAX programs, on XLA's own buffers and without copies."""

import atexit
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxscan.backends import unstable
from jaxscan.backends.op import get_local_devices
from jaxscan.backends.selfcheck import run_outside_trace

_PROBE_TARGET = "jaxscan_probe"

_handlers: list[tuple[str, Any]] = []  # XLA holds raw pointers to these, so they must stay alive.


def call_target(
    name: str,
    result_shapes: Sequence[tuple[int, ...]],
    *operands: Array,
    aliased_operand: int | None = None,
) -> list[Array]:
    """Calls the function that was registered under `name`, and returns its float32 results.

    Args:
        name: The result of `register_target`.
        result_shapes: The shape of each result.
        operands: The inputs. Those that are not int32 are converted to float32.
        aliased_operand: The index of an operand whose buffer the first result reuses.
    """
    arrays = [x if x.dtype == jnp.int32 else x.astype(jnp.float32) for x in operands]
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in result_shapes]
    aliases = {} if aliased_operand is None else {aliased_operand: 0}
    function = jax.ffi.ffi_call(name, specs, vmap_method="sequential", input_output_aliases=aliases)
    results = function(*arrays)
    return unstable.unify_varying_axes((list(results), operands))[0]


def register_target(name: str, function: Callable[..., None]) -> str:
    """Registers `function(*inputs, *outputs)`, on NumPy views, as an FFI target. Returns `name`."""

    def handle_call(frame: Any) -> int | None:
        try:
            if query := _get_metadata_query(frame):
                _fill_metadata(query)
            else:
                inputs = frame.args.args[: frame.args.size]
                outputs = frame.rets.rets[: frame.rets.size]
                function(*map(_view_buffer, inputs + outputs))
        except BaseException as error:  # ctypes would discard it, leaving the outputs undefined.
            message = f"{name}: {error!r}".encode()
            struct_size = ctypes.sizeof(unstable.ErrorArgs)
            args = unstable.ErrorArgs(struct_size, None, message, unstable.FFI_INTERNAL_ERROR)
            return int(frame.api.contents.XLA_FFI_Error_Create(args))
        return None

    _register_handler(name, handle_call)
    return name


def get_target_names() -> list[str]:
    """Returns the names of the targets that have been registered."""
    return [name for name, _ in _handlers]


def _view_buffer(pointer: Any) -> np.ndarray:
    buffer = pointer.contents
    shape = buffer.dims[: buffer.rank]
    dtype = np.dtype(unstable.FFI_DTYPES[buffer.dtype])
    byte_array_type = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, byte_array_type.from_address(buffer.data or 0))


def _get_metadata_query(frame: Any) -> Any:
    """Returns None except in the one call in which XLA asks a handler for its API version."""
    address = frame.extension_start
    if address and unstable.Extension.from_address(address).type == unstable.FFI_METADATA_EXTENSION:
        return unstable.MetadataQuery.from_address(address)
    return None


def _fill_metadata(query: Any) -> None:
    metadata = query.metadata.contents
    metadata.api_version.major_version, metadata.api_version.minor_version = unstable.FFI_VERSION
    metadata.traits = 0


def _register_handler(name: str, handle_call: Callable[[Any], int | None]) -> None:
    handler = unstable.Handler(lambda pointer: handle_call(pointer.contents))
    _handlers.append((name, handler))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")


def _check_struct_size(struct: Any, reported_size: int | None = None, exact: bool = False) -> None:
    """XLA may append fields to a structure. One that is embedded in another must be `exact`."""
    last_name, last_type = struct._fields_[-1]
    expected = getattr(type(struct), last_name).offset + ctypes.sizeof(last_type)
    actual = struct.struct_size if reported_size is None else reported_size
    if actual < expected or (exact and actual != expected):
        raise ValueError(f"XLA_FFI_{type(struct).__name__} has {actual} bytes, expected {expected}")


def _check_frame_layout(frame: Any) -> None:
    """Checks the size of each structure before it dereferences any pointer in that structure."""
    _check_struct_size(frame)
    _check_struct_size(frame.args, exact=True)
    _check_struct_size(frame.rets, exact=True)
    if query := _get_metadata_query(frame):
        _check_struct_size(query, query.extension_base.struct_size, exact=True)
        _check_struct_size(query.metadata.contents)
        _fill_metadata(query)
        return
    api = frame.api.contents
    _check_struct_size(api)
    _check_struct_size(api.api_version, exact=True)
    if (major := api.api_version.major_version) != unstable.FFI_VERSION[0]:
        raise ValueError(f"its major version is {major}, expected {unstable.FFI_VERSION[0]}")
    _check_struct_size(frame.args.args[0].contents)


def _run_probe(device: jax.Device) -> None:
    jax.block_until_ready(call_target(_PROBE_TARGET, [(1,)], jax.device_put(np.float32(0), device)))


def _wait_for_running_programs() -> None:
    """Prevents a callback during interpreter shutdown, which would hang the process.

    A device runs its programs in order, so waiting for a new program waits for all earlier ones.
    """
    for device in get_local_devices("cpu"):
        _run_probe(device)


@functools.cache
def get_unsupported_reason() -> str | None:
    """Returns why XLA's FFI is incompatible with the structures in `unstable`, or None.

    This runs a handler that only inspects its call frame. Other targets may be registered only
    after it has returned None.
    """
    errors: list[Exception] = []

    def inspect_frame(frame: Any) -> None:
        try:
            _check_frame_layout(frame)
        except ValueError as error:
            errors.append(error)

    try:
        _register_handler(_PROBE_TARGET, inspect_frame)
        for device in get_local_devices("cpu")[:1]:
            run_outside_trace(functools.partial(_run_probe, device))
    except Exception as error:  # XLA rejects a handler whose API version it does not support.
        errors.append(error)
    if errors:
        return f"the FFI of JAX {jax.__version__} is incompatible with jaxscan ({errors[0]})"
    atexit.register(_wait_for_running_programs)
    return None
