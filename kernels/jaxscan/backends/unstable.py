"""Every use of a JAX or XLA interface that may change without notice.

`tests/jaxscan/backends/test_unstable.py` has a test for each. The exception is Mosaic GPU, which is
experimental as a whole and is used by `gpu/mosaic.py`.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax
from jax.extend.core import Primitive  # noqa: TID251
from jax.interpreters import batching, mlir  # noqa: TID251


def unify_varying_axes[T](arrays: T) -> T:
    """Inside `shard_map`, makes every leaf of `arrays` vary over the axes that any leaf does.

    The transpose of this cast sums the gradient of a replicated input over the devices.
    """

    def get_varying_axes(x: Any) -> frozenset[str]:
        return frozenset(jax.typeof(x).manual_axis_type.varying)

    all_axes = frozenset[str]().union(*map(get_varying_axes, jax.tree.leaves(arrays)))
    if not all_axes:
        return arrays
    result: T = jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(all_axes - get_varying_axes(x)), to="varying"), arrays
    )
    return result


def is_saving_forward_pass(primitive: Any) -> bool:
    """Returns whether `primitive` is the forward rule of a custom_vjp with `optimize_remat`."""
    return bool(primitive.name == "remat_opt")


def override_mosaic_target(
    compute_capability: tuple[int, int],
) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which Mosaic compiles for `compute_capability`, as (major, minor).

    Mosaic otherwise queries the default device, and assumes sm_90 if that is a CPU.
    """
    from unittest import mock  # Slow to import.

    target = "jax.experimental.mosaic.gpu.utils._infer_arch"
    return mock.patch(target, return_value=compute_capability)


_deferred_p = Primitive("jaxscan")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)


def defer_to_lowering[T](
    function: Callable[..., T], abstract_fn: Callable[..., T], *args: Any
) -> T:
    """Returns `function(platform, *args)`, which is traced only when the platform is known.

    `lax.platform_dependent` would trace every platform's branch, and so import and check every
    platform's kernels. The result is not differentiable.

    Args:
        function: Takes the platform's name and `args`.
        abstract_fn: Takes `args`, and returns any value with the result's shapes and dtypes.
        args: Trees of arrays.
    """
    leaves, treedef = jax.tree.flatten(args)
    unflatten = functools.partial(jax.tree.unflatten, treedef)
    jaxpr, result_specs = jax.make_jaxpr(abstract_fn, return_shape=True)(*args)
    results = _deferred_p.bind(
        *leaves,
        out_avals=tuple(jaxpr.out_avals),
        function=lambda platform, *xs: jax.tree.leaves(function(platform, *unflatten(xs))),
        abstract_fn=lambda *xs: jax.tree.leaves(abstract_fn(*unflatten(xs))),
    )
    result: T = jax.tree.unflatten(jax.tree.structure(result_specs), results)
    return result


def _evaluate_deferred(*leaves: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_deferred_p.bind, **params))(*leaves)


def _batch_deferred(
    leaves: Sequence[Any], in_axes: Any, *, function: Any, abstract_fn: Any, out_avals: Any
) -> Any:
    def apply_batched(platform: str, *xs: Any) -> Any:
        return jax.vmap(functools.partial(function, platform), tuple(in_axes))(*xs)

    results = defer_to_lowering(apply_batched, jax.vmap(abstract_fn, tuple(in_axes)), *leaves)
    return results, [0] * len(out_avals)


def _lower_deferred(platform: str, context: Any, *args: Any, function: Any, **_: Any) -> Any:
    return mlir.lower_fun(functools.partial(function, platform))(context, *args)


_deferred_p.def_impl(_evaluate_deferred)
batching.primitive_batchers[_deferred_p] = _batch_deferred
mlir.register_lowering(_deferred_p, functools.partial(_lower_deferred, "another platform"))
for _platform in ("cpu", "cuda"):
    _rule = functools.partial(_lower_deferred, _platform)
    mlir.register_lowering(_deferred_p, _rule, platform=_platform)


# XLA's FFI, as declared in `xla/ffi/api/c_api.h`, which ships in jaxlib. Each structure is mirrored
# up to the last field that jaxscan uses.

FFI_VERSION = (0, 4)
FFI_METADATA_EXTENSION = 1
FFI_INTERNAL_ERROR = 13
FFI_DTYPES = {4: "int32", 11: "float32"}


def _define_struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})  # noqa: TID251


_HEADER_FIELDS = {"struct_size": c_size_t, "extension_start": c_void_p}
Version = _define_struct("Api_Version", **_HEADER_FIELDS, major_version=c_int, minor_version=c_int)
Metadata = _define_struct("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
Extension = _define_struct("InternalExtension", struct_size=c_size_t, type=c_int, next=c_void_p)
MetadataQuery = _define_struct(
    "Metadata_Extension", extension_base=Extension, metadata=POINTER(Metadata)
)
ErrorArgs = _define_struct("Error_Create_Args", **_HEADER_FIELDS, message=c_char_p, errc=c_int)
Api = _define_struct(
    "Api",
    **_HEADER_FIELDS,
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=ctypes.CFUNCTYPE(c_void_p, POINTER(ErrorArgs)),
)
Buffer = _define_struct(
    "Buffer", **_HEADER_FIELDS, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64)
)
Args = _define_struct(
    "Args", **_HEADER_FIELDS, size=c_int64, types=c_void_p, args=POINTER(POINTER(Buffer))
)
Rets = _define_struct(
    "Rets", **_HEADER_FIELDS, size=c_int64, types=c_void_p, rets=POINTER(POINTER(Buffer))
)
CallFrame = _define_struct(
    "CallFrame", **_HEADER_FIELDS, api=POINTER(Api), ctx=c_void_p, stage=c_int, args=Args, rets=Rets
)
Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(CallFrame))
