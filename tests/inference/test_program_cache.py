"""The cache of what commands learn by tracing a network."""

import threading

import jax
import numpy as np
import pytest

from jaxrestore.inference import program_cache
from jaxrestore.io.image_reader import read_image
from jaxrestore.models import trace_cache
from jaxrestore.runtime import process
from jaxscan import kernels_off
from jaxscan.backends import selfcheck
from tests.helpers import PHOTO_PATH, run_module, save_image


@pytest.fixture
def enabled_cache(monkeypatch, tmp_path):
    is_configured = threading.Event()
    is_configured.set()
    monkeypatch.setattr(process, "is_configured", is_configured)
    monkeypatch.setattr(selfcheck, "has_failed", threading.Event())
    monkeypatch.setattr(trace_cache, "has_loaded_python_file", lambda: False)
    monkeypatch.setattr(trace_cache, "get_cache_directory", lambda _: tmp_path)


@pytest.mark.usefixtures("enabled_cache")
def test_entry_is_read_only_under_its_key_and_intact(tmp_path):
    trace_cache.write_entry("key", b"content")
    assert (trace_cache.read_entry("key"), trace_cache.read_entry("other")) == (b"content", None)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert trace_cache.read_entry("key") is None


@pytest.mark.usefixtures("enabled_cache")
def test_program_is_not_cached_without_kernels_or_after_a_failed_self_check():
    device = jax.devices("cpu")[0]
    assert program_cache.make_key("program", device)
    with kernels_off():
        assert program_cache.make_key("program", device) is None
    selfcheck.has_failed.set()
    assert program_cache.make_key("program", device) is None


@pytest.mark.slow
def test_second_restore_does_not_trace_unless_a_plugin_is_loaded(tmp_path):
    input_path = save_image(tmp_path / "in.png", read_image(PHOTO_PATH).pixels[:40, :52])
    (tmp_path / "plugin.py").touch()

    def restore(name, *flags):
        arguments = input_path, "--output", tmp_path / name, "--model", "upscale-x2", *flags
        log = run_module("jaxrestore.restore", *arguments, env={"XDG_CACHE_HOME": str(tmp_path)})
        return "Compiling" in log, read_image(tmp_path / name).pixels

    has_traced, outputs = zip(
        restore("cold.png"),
        restore("warm.png"),
        restore("plugin.png", "--plugin", tmp_path / "plugin.py"),
        strict=True,
    )
    assert has_traced == (True, False, True)
    np.testing.assert_array_equal(outputs[1:], outputs[:-1])
