"""Tests of platform selection, with a mock NVIDIA driver."""

import ctypes
import logging
import os
import sys
import types

import pytest

from jaxrestore import cli
from jaxrestore.runtime import nvidia, process

COMPUTE_CAPABILITY_MAJOR = 75


def make_driver_function(get_result):
    def write_result(pointer, *arguments):
        pointer.contents.value = get_result(*arguments)
        return 0

    return write_result


@pytest.fixture
def mock_driver(monkeypatch):
    """Returns a function that installs a mock driver and CUDA plugin. JAX_PLATFORMS is unset."""
    monkeypatch.setattr(os, "environ", os.environ | {"JAX_PLATFORMS": ""})
    monkeypatch.setattr(sys, "platform", "linux")

    def install(error_code=0, capabilities=((9, 0),), driver_version=13000, cuda_version=13):
        driver = types.SimpleNamespace(
            cuInit=lambda _: error_code,
            cuDeviceGetCount=make_driver_function(lambda: len(capabilities)),
            cuDriverGetVersion=make_driver_function(lambda: driver_version),
            cuDeviceGet=make_driver_function(lambda index: index),
            cuDeviceGetAttribute=make_driver_function(
                lambda attribute, device: capabilities[device][attribute - COMPUTE_CAPABILITY_MAJOR]
            ),
        )
        monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
        monkeypatch.setattr(nvidia, "get_cuda_major_version", lambda: cuda_version)

    return install


@pytest.mark.parametrize(
    ("driver_options", "expected_platforms"),
    [
        ({}, "cuda,cpu"),
        ({"error_code": 100}, "cpu"),
        ({"capabilities": [(7, 5)]}, "cuda,cpu"),
        ({"capabilities": [(7, 0)], "driver_version": 12020, "cuda_version": 12}, "cuda,cpu"),
        ({"cuda_version": None}, ""),
    ],
    ids=["H100", "no GPU", "T4", "V100 with CUDA 12", "no plugin"],
)
def test_select_platform_sets_jax_platforms(mock_driver, driver_options, expected_platforms):
    mock_driver(**driver_options)
    process.select_platform()
    assert os.environ["JAX_PLATFORMS"] == expected_platforms


@pytest.mark.parametrize(
    ("driver_options", "cause"),
    [
        ({"error_code": 803}, "error 803: its library and its kernel module differ"),
        ({"error_code": 999}, "error 999: check the output of nvidia-smi"),
        ({"driver_version": 12080}, "driver 580 or later; upgrade it, or install the cuda12 extra"),
        (
            {"capabilities": [(9, 0), (7, 0)]},
            "GPU 1 has compute capability 7.0, too old for CUDA 13",
        ),
    ],
)
def test_run_command_reports_driver_error_except_for_help(
    mock_driver, monkeypatch, driver_options, cause
):
    monkeypatch.setattr(logging, "getLogger", lambda name=None: logging.Logger("unused"))
    mock_driver(**driver_options)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.* set JAX_PLATFORMS=cpu$"):
        cli.run_command(lambda _: 7, [])
    with pytest.raises(SystemExit, match=r"^7$"):
        cli.run_command(lambda _: 7, ["--help"])
    os.environ["JAX_PLATFORMS"] = "cpu"
    process.select_platform()


def test_select_platform_only_warns_of_driver_error_without_plugin(mock_driver, monkeypatch):
    records = []
    monkeypatch.setattr(process.logger, "handle", records.append)
    mock_driver(error_code=803, cuda_version=None)
    process.select_platform()
    assert os.environ["JAX_PLATFORMS"] == "cpu"
    assert "error 803" in records[0].getMessage()
