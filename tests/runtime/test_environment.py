"""Tests of new processes: their environment variables and their imports."""

import jax
import numpy as np
import pytest

from jaxrestore import restore
from jaxrestore.io import image_reader
from tests.helpers import PHOTO_PATH, run_module, save_image

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("env", [{"JAX_ENABLE_X64": "1"}, {"JAXSCAN_KERNELS": "off"}], ids=str)
def test_restore_output_is_independent_of_environment(tmp_path, env):
    source = save_image(tmp_path / "in.png", image_reader.read_image(PHOTO_PATH).pixels[:40, :56])
    expected_path, actual_path = tmp_path / "expected.png", tmp_path / "actual.png"
    restore.main([str(source), "--output", str(expected_path)])
    env = env | {"PYTHONPROFILEIMPORTTIME": "1"}
    output = run_module("jaxrestore.restore", source, "--output", actual_path, env=env)
    uses_cpu_kernels = "JAXSCAN_KERNELS" not in env and jax.default_backend() == "cpu"  # noqa: TID251
    assert ("numba" in output) == uses_cpu_kernels
    expected = image_reader.read_image(expected_path).pixels.astype(int)
    assert np.abs(image_reader.read_image(actual_path).pixels - expected).max() <= 1


def test_models_import_without_data_libraries():
    modules = set(run_module("tests.runtime.programs.list_imported_modules").split())
    assert "jaxrestore.models" in modules
    assert not modules & {"grain", "tyro", "pyvips", "numba", "orbax", "cv2", "tensorflow_datasets"}
