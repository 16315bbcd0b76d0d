"""Tests of the queries for the NVIDIA driver and JAX's CUDA plugin."""

import ctypes
import os
import sys

import pytest

from jaxrestore.errors import InputError
from jaxrestore.runtime import nvidia


def test_get_gpu_count_raises_only_for_gpu_without_driver_library(monkeypatch):
    def fail_to_load(name):
        raise OSError(f"{name}: not found")

    monkeypatch.setattr(ctypes, "CDLL", fail_to_load)
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    assert nvidia.get_gpu_count() == 0
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl")
    with pytest.raises(InputError, match="no driver library"):
        nvidia.get_gpu_count()


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA plugins for Linux only")
def test_get_cuda_major_version_finds_installed_plugin():
    assert nvidia.get_cuda_major_version() == 13
