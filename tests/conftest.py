import dataclasses
import importlib.util
import os
import tempfile
from pathlib import Path

import jaxtyping
import pytest

from jaxrestore.runtime import process

# One cache for all workers and the commands they start, and never the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxrestore-tests-")
    os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{os.environ['XDG_CACHE_HOME']}/compiled")
process.configure_process()
process.is_configured.clear()  # The trace cache would hide the effects of monkeypatching.
if os.environ.get("JAX_PLATFORMS") == "cpu":
    # The programs are tiny, so compilation dominates. OPTIMIZED_XLA_ENV reverts this.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)

# The kernel tests also run on GPU hosts that have neither of these.
if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")
if importlib.util.find_spec("beartype"):
    from tests import shape_checking

    shape_checking.install_shape_checks()


@pytest.fixture(autouse=True)
def _assert_no_self_check_failure(caplog):
    """The fallback gives correct results, which would hide it. Tests of it clear the log."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "ITS SELF-CHECK" in r.message]


@pytest.fixture
def unchecked_annotations():
    """Disables runtime shape checks, for tests of the errors that users see."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(autouse=True)
def _limit_memory_maps():
    """Each compiled program holds memory maps, of which Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def identity_model_path(tmp_path_factory):
    """The path of a denoiser whose output equals its input."""
    from jaxrestore.weights.locate import load_weights

    weights = load_weights(Path(__file__).parent / "stored/v1")
    zeros = jax.tree.map(lambda x: 0 * x, weights.variables)
    path = tmp_path_factory.mktemp("model") / "identity.safetensors"
    dataclasses.replace(weights, variables=zeros).save(path)
    return path
