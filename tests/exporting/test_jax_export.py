import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrestore
from jaxrestore import export
from jaxrestore.errors import InputError
from tests.helpers import STORED_DIRECTORY, make_random_image
from tests.reference_data import REFERENCE_DIRECTORY

RUNNER_PATH = Path(__file__).with_name("run_exported_program.py")


@pytest.mark.parametrize(
    "model_path",
    [STORED_DIRECTORY / "v1", REFERENCE_DIRECTORY / "checkpoints/pixmamba.pth"],
    ids=["eamamba", "pixmamba"],
)
@pytest.mark.slow
def test_export_writes_a_program_that_needs_only_jax(tmp_path, model_path):
    output_flags = ["--output", str(tmp_path / "model.jax")]
    export.main(["--model", str(model_path), *output_flags, "--size", "17", "30"])
    images = np.stack(
        [make_random_image(17, 30, seed) / np.float32(255 * 4**seed) for seed in range(3)]
    )
    np.save(tmp_path / "input.npy", images)
    subprocess.run([sys.executable, "-P", RUNNER_PATH], cwd=tmp_path, check=True)
    expected = jaxrestore.load(model_path)(images)
    np.testing.assert_allclose(np.load(tmp_path / "output.npy"), expected, atol=5e-5)
    with pytest.raises(InputError, match="--overwrite"):
        export.main(["--model", "unused", *output_flags, "--size", "8", "8"])


def test_export_requires_a_size(tmp_path):
    with pytest.raises(InputError, match="pass --size"):
        export.main(["--model", str(STORED_DIRECTORY / "v1"), "--output", str(tmp_path / "m.jax")])
    assert not list(tmp_path.iterdir())
