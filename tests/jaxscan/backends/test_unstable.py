"""Tests that fail when JAX or XLA changes an interface that `backends/unstable.py` relies on."""

import ctypes
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from jaxscan.backends import unstable
from jaxscan.backends.cpu import ffi
from tests.helpers import REPOSITORY_ROOT
from tests.jaxscan.cases import CASES

FFI_HEADER = re.sub("//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
STRUCTS = [x for x in vars(unstable).values() if isinstance(x, type(ctypes.Structure))]  # noqa: TID251


def test_unstable_is_only_module_with_unstable_strings_and_attributes():
    """Ruff's banned-api rule covers imports, but cannot match a string or a value's attribute."""
    pattern = r"\b(remat_opt|manual_axis_type|_infer_arch)\b"
    paths = [
        x for name in ("kernels", "jaxrestore") for x in (REPOSITORY_ROOT / name).rglob("*.py")
    ]
    assert [path.name for path in paths if re.search(pattern, path.read_text())] == ["unstable.py"]


def test_scans_saveable_distinguishes_scan_from_other_primitives():
    decisions = []

    def record_decision(primitive, *args, **params):
        decisions.append(jaxscan.scans_saveable(primitive, *args, **params))
        return decisions[-1]

    case = CASES["scan"]
    function = jax.checkpoint(lambda *arrays: case.function(*arrays).sum(), policy=record_decision)
    jax.eval_shape(jax.grad(function), *case.sample_arguments()[0])
    assert set(decisions) == {True, False}


def test_unify_varying_axes_makes_replicated_array_vary():
    def unify_arrays(sharded, replicated):
        assert jax.typeof(replicated) != jax.typeof(sharded)
        sharded, replicated = unstable.unify_varying_axes((sharded, replicated))
        assert jax.typeof(replicated) == jax.typeof(sharded)
        return replicated

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    function = jax.shard_map(
        unify_arrays, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    assert function(np.zeros(2), np.ones(1)).tolist() == [1, 1]


def test_override_mosaic_target_sets_architecture():
    from jax.experimental.mosaic.gpu import utils

    with unstable.override_mosaic_target((8, 6)):
        assert (utils.get_arch().major, utils.get_arch().minor) == (8, 6)


def test_defer_to_lowering_traces_only_for_target_platform():
    platforms = []

    def double_on_platform(platform, x):
        platforms.append(platform)
        return 2 * x

    def double_deferred(x):
        return unstable.defer_to_lowering(double_on_platform, jnp.zeros_like, x)

    traced = jax.jit(jax.vmap(double_deferred, 1)).trace(np.ones((2, 3), np.float32))
    assert (platforms, traced.out_info.shape) == ([], (3, 2))
    traced.lower(lowering_platforms=("cuda",))
    assert platforms == ["cuda"]
    with jax.disable_jit():
        assert double_deferred(jnp.ones(())) == 2


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_ffi_struct_matches_prefix_of_jaxlib_header(struct):
    name = struct.__name__
    if name == "InternalExtension":  # Older headers name it Extension_Base.
        name = "(?:InternalExtension|Extension_Base)"
    body = re.search(rf"struct XLA_FFI_{name} \{{(.*?)\}}", FFI_HEADER, re.DOTALL)[1]
    header_fields = re.findall(r"(\w+)\)?;", body)
    assert header_fields[: len(struct._fields_)] == [field for field, _ in struct._fields_]


def test_ffi_constants_match_jaxlib_header():
    def read_constant(name):
        return int(re.search(rf"XLA_FFI_{name} (?:= )?(\d+)", FFI_HEADER)[1])

    assert read_constant("API_MAJOR") == unstable.FFI_VERSION[0]
    assert read_constant("(?:Internal)?Extension_Metadata") == unstable.FFI_METADATA_EXTENSION
    assert read_constant("Error_Code_INTERNAL") == unstable.FFI_INTERNAL_ERROR
    dtypes = {read_constant("DataType_S32"): "int32", read_constant("DataType_F32"): "float32"}
    assert dtypes == unstable.FFI_DTYPES
    assert ffi.get_unsupported_reason() is None
