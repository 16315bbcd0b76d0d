"""Reads PyTorch's zip checkpoints without PyTorch, and without executing code from them.

The pickle is interpreted here, opcode by opcode, into plain data: no name in it is ever imported
or called, and an object of any class but a dictionary or a tensor becomes None.
"""

import contextlib
import dataclasses
import math
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxrestore.errors import InputError, require

_MAX_PICKLE_BYTES = 1 << 26
_DTYPES: dict[str, Any] = {
    "torch FloatStorage": "<f4",
    "torch DoubleStorage": "<f8",
    "torch HalfStorage": "<f2",
    "torch BFloat16Storage": ml_dtypes.bfloat16,
    "torch LongStorage": "<i8",
    "torch IntStorage": "<i4",
}
_LITERALS = (
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES", "BINSTRING", "SHORT_BINSTRING", "NONE"),
)
_EMPTY_CONTAINERS = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_SET": list,
}


@dataclasses.dataclass(frozen=True)
class _GlobalName:
    text: str


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor's location in the archive, as unpickled and not yet validated."""

    storage: Any
    offset: Any
    shape: Any
    strides: Any


def _evaluate_call(function: Any, args: Any) -> Any:
    match function.text if isinstance(function, _GlobalName) else None:
        case "collections OrderedDict":
            return {}
        case "torch._utils _rebuild_tensor_v2":
            return Tensor(*args[:4])
        case "torch._utils _rebuild_parameter":
            return args[0]
    return None


def _set_items(target: Any, items: list[Any]) -> None:
    if isinstance(target, dict):
        # Hashing a key of another type, such as a deeply nested tuple, can take exponential time.
        pairs = zip(items[::2], items[1::2], strict=True)
        target.update((key, value) for key, value in pairs if isinstance(key, str | int))


def _interpret_pickle(pickle: bytes) -> Any:
    stack: list[Any] = []
    marked_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _EMPTY_CONTAINERS:
                stack.append(_EMPTY_CONTAINERS[name]())
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "GLOBAL":
                stack.append(_GlobalName(str(argument)))
            case "STACK_GLOBAL":
                stack[-2:] = [_GlobalName(" ".join(stack[-2:]))]
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marked_stacks.append(stack)
                stack = []
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack[-int(name[-1]) :] = [tuple(stack[-int(name[-1]) :])]
            case "TUPLE" | "FROZENSET":
                items, stack = stack, marked_stacks.pop()
                stack.append(tuple(items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items, stack = (
                    ([stack.pop()], stack) if name == "APPEND" else (stack, marked_stacks.pop())
                )
                if isinstance(stack[-1], list):
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items, stack = (
                    (stack[-2:], stack[:-2]) if name == "SETITEM" else (stack, marked_stacks.pop())
                )
                _set_items(stack[-1], items)
            case "REDUCE" | "NEWOBJ":
                stack[-2:] = [_evaluate_call(*stack[-2:])]
            case "BUILD" | "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":
                pass
            case _:
                raise ValueError(f"unsupported pickle opcode {name}")
    return stack[-1]


class Archive:
    """An open checkpoint. `contents` is its unpickled object, with `Tensor` placeholders."""

    def __init__(self, file: zipfile.ZipFile, size: int) -> None:
        self._file = file
        # Overlapping tensors could otherwise exhaust memory.
        self._remaining_bytes = 4 * size
        pickles = [name for name in file.namelist() if name.endswith("/data.pkl")]
        require(len(pickles) == 1, "it is a zip file but not a PyTorch checkpoint")
        self._prefix = pickles[0].removesuffix("data.pkl")
        if f"{self._prefix}byteorder" in file.namelist():
            require(
                self._read_member("byteorder") == b"little", "it was saved on a big-endian machine"
            )
        self.contents = _interpret_pickle(self._read_member("data.pkl", _MAX_PICKLE_BYTES))

    def _read_member(self, name: str, limit: float = math.inf) -> bytes:
        info = self._file.getinfo(self._prefix + name)
        self._reserve_bytes(info.file_size, name)
        require(info.file_size <= limit, f"its {name} is over the limit of {limit} bytes")
        with self._file.open(info) as member:
            return member.read(info.file_size)

    def _reserve_bytes(self, size: int, name: str) -> None:
        self._remaining_bytes -= size
        require(self._remaining_bytes >= 0, f"{name} claims far more bytes than the file has")

    def tensors(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Validates and reads each `Tensor` of a state dictionary."""
        storages: dict[str, bytes] = {}
        arrays = {}
        for key, tensor in state.items():
            require(isinstance(tensor, Tensor), f"{key} is not a tensor")
            _, kind, storage, *_ = tensor.storage
            numbers = (tensor.offset, *tensor.shape, *tensor.strides)
            require(
                isinstance(storage, str)
                and all(type(n) is int and 0 <= n < 2**40 for n in numbers),
                f"{key} has an impossible shape",
            )
            require(kind.text in _DTYPES, f"{key} has the unsupported type {kind.text}")
            if storage not in storages:
                storages[storage] = self._read_member(f"data/{storage}")
            flat = np.frombuffer(storages[storage], _DTYPES[kind.text])
            sizes_and_strides = zip(tensor.shape, tensor.strides, strict=True)
            last_index = tensor.offset + sum((n - 1) * stride for n, stride in sizes_and_strides)
            require(
                0 not in tensor.shape and last_index < flat.size,
                f"{key} reaches outside its storage",
            )
            self._reserve_bytes(math.prod(tensor.shape) * flat.itemsize, key)
            strides = [stride * flat.itemsize for stride in tensor.strides]
            arrays[key] = np.lib.stride_tricks.as_strided(
                flat[tensor.offset :], tensor.shape, strides
            ).copy()
        return arrays


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Archive]:
    """Opens a checkpoint. Any exception in the block becomes an `InputError` that names `path`."""
    require(
        zipfile.is_zipfile(path),
        f"{path} is truncated, or is not a checkpoint of PyTorch 1.6 or later; copy it again",
    )
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file, path.stat().st_size)
    except InputError as error:
        raise InputError(f"cannot use {path}: {error}") from error
    except Exception as error:  # A corrupt or malicious file can cause any exception.
        raise InputError(
            f"cannot use {path}: it is corrupt or in another format ({error!r:.200})"
        ) from error
