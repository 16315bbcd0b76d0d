import pytest

from tests.evaluation.helpers import read_json, run_evaluate


@pytest.fixture
def score(tmp_path):
    """Returns a function that runs `evaluate` on tmp_path/data, and returns the JSON's content."""

    def score_model(
        benchmark, *flags, model="identity", data=tmp_path / "data", json_name="scores.json"
    ):
        path = tmp_path / json_name
        run_evaluate(
            "--model", model, "--benchmark", benchmark, "--data", data, "--json", path, *flags
        )
        return read_json(path)

    return score_model
