"""The JSON, CSV and submission files."""

import base64

import pytest

from jaxrestore.errors import InputError
from tests import synthetic_datasets
from tests.evaluation.helpers import read_csv, run_evaluate
from tests.helpers import make_random_image, save_image


def test_write_submission_encodes_each_sidd_block(tmp_path):
    synthetic_datasets.write_sidd(tmp_path)
    path = tmp_path / "SubmitSrgb.csv"
    run_evaluate(
        "--model", "identity", "--benchmark", "sidd", "--data", tmp_path, "--submission", path
    )
    assert [(row["ID"], base64.b64decode(row["BLOCK"])) for row in read_csv(path)] == [
        (str(index), bytes([10 * index + 12]) * 24 * 24 * 3) for index in range(6)
    ]


def test_resolve_csv_path_replaces_only_scores_by_default(tmp_path, score):
    save_image(tmp_path / "data/a.png", make_random_image(24, 24))
    (tmp_path / "scores.csv").write_text("image,mine\n")
    with pytest.raises(InputError, match="--csv"):
        score("no-reference")
    with pytest.raises(InputError, match="would both be written to"):
        score("no-reference", "--csv", tmp_path / "out", json_name="out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "scores.csv"]
    assert (tmp_path / "scores.csv").read_text() == "image,mine\n"
    score("no-reference", "--csv", tmp_path / "scores.csv")
    assert score("no-reference")["images"] == 1
