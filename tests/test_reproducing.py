"""The commands of docs/reproducing.md work, and its scores and estimates match their sources."""

import csv
import json
import re
import shlex
import shutil
from typing import NamedTuple

import pytest

from experiments import ablations
from jaxrestore import cli, evaluate
from jaxrestore.data.splits import prepare_splits
from jaxrestore.evaluation.benchmark import evaluate_benchmark
from tests import synthetic_datasets
from tests.helpers import REPOSITORY_ROOT, save_image

PAGE_PATH = REPOSITORY_ROOT / "docs" / "reproducing.md"
PAPER_DIRECTORY = REPOSITORY_ROOT / "jaxrestore" / "evaluation" / "papers"

AUTHORS_ROW_LABELS = ("EAMamba", "PixMamba", "+ all-around scan")
SECONDS_PER_PIXEL = {"eamamba": 0.109 / (8 * 128 * 128), "pixmamba": 0.152 / (16 * 256 * 256)}

MIN_PAIRED_PSNR = 45
"""A synthetic input is its target plus 1, which is 48 dB. Any other target is below 40 dB."""


class PublishedResult(NamedTuple):
    """One row of the page's tables of results."""

    table_name: str
    training_argv: list[str]
    scoring_argv: list[str]
    scores_by_metric: dict[str, list[float]]
    hours: str


def parse_scores(cell):
    """Converts "PSNR 1, 2; SSIM 3" to {"psnr": [1, 2], "ssim": [3]}."""
    groups = (group.split(maxsplit=1) for group in cell.split("; "))
    return {metric.lower(): list(map(float, scores.split(", "))) for metric, scores in groups}


def read_results(heading):
    section = PAGE_PATH.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    _, *table_lines = (line for line in section.splitlines() if line.startswith("| "))
    results = []
    for line in table_lines:
        title, _, training, scoring, scores, hours = line.strip("| ").split(" | ")
        (table_name,) = re.findall(r"papers/([\w-]+)\.csv", title)
        training_argv, scoring_argv = (shlex.split(cell.strip("`")) for cell in (training, scoring))
        results.append(
            PublishedResult(table_name, training_argv, scoring_argv, parse_scores(scores), hours)
        )
    return results


MAIN_RESULTS, ABLATION_RESULTS = read_results("Results"), read_results("Ablation tables")


def parametrize_results(results):
    ids = [f"{result.table_name}-{result.scoring_argv[-1]}" for result in results]
    return pytest.mark.parametrize("result", results, ids=ids)


def read_paper_table(table_name):
    with (PAPER_DIRECTORY / f"{table_name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_authors_scores(table_name):
    """Returns the scores of the paper's own model, by BENCHMARK:SET:METRIC."""
    rows = [row for row in read_paper_table(table_name) if row["method"] in AUTHORS_ROW_LABELS]
    return {column: float(row[column]) for row in rows for column in row if ":" in column}


def estimate_hours(config):
    stage_ranges = config.get_stage_ranges()
    pixel_count = sum(len(steps) * stage.batch * stage.crop**2 for steps, stage in stage_ranges)
    hours = pixel_count * SECONDS_PER_PIXEL[config.model.kind] / 3600
    return f"{hours:.0f}" if hours >= 10 else f"{hours:.1f}"


def parse_training_config(argv):
    return cli.parse_config(argv[argv.index("--config") :], "train", "")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Contains a synthetic dataset at each path that the page names."""
    root = tmp_path_factory.mktemp("datasets")
    synthetic_datasets.write_dfwb(root / "DFWB")
    synthetic_datasets.write_sidd(root / "SIDD")
    synthetic_datasets.write_realsr(root / "RealSR")
    synthetic_datasets.write_gopro(root)
    synthetic_datasets.write_hide(root)
    synthetic_datasets.write_reside(root / "RESIDE")
    synthetic_datasets.write_dpdd(root / "DPDD")
    synthetic_datasets.write_uieb(root / "data")
    shutil.copytree(root / "data/uieb/valid/raw-890", root / "data/uieb/valid_t90")
    shutil.copytree(root / "data/uieb/test", root / "C60")
    for path in (
        "CBSD68/101085.png",
        "Kodak24/kodim01.png",
        "McMaster/1.tif",
        "Urban100/img001.png",
        "data/uccs/blue/blue_00.jpg",
        "data/uccs/blue-green/bg_00.jpg",
    ):
        save_image(root / path, synthetic_datasets.make_constant_image(100))
    return root


@pytest.fixture(autouse=True)
def _enter_dataset_directory(dataset_directory, monkeypatch):
    monkeypatch.chdir(dataset_directory)


def score_inputs(result, directory):
    """Runs the scoring command on its inputs instead of a model's outputs.

    Returns:
        The JSON summary of each noise level.
    """
    assert result.scoring_argv[:3] == ["jaxrestore", "evaluate", "--model"]
    json_path = directory / "scores.json"
    evaluate.main(["--model", "identity", *result.scoring_argv[4:], "--json", str(json_path)])
    report = json.loads(json_path.read_text())
    return report.get("results", [report])


@parametrize_results(MAIN_RESULTS)
def test_training_command_finds_pairs_and_matches_its_estimate(result):
    assert result.training_argv[:2] == ["jaxrestore", "train"]
    config = parse_training_config(result.training_argv)
    assert prepare_splits(config).training
    assert str(config.workdir) == result.scoring_argv[result.scoring_argv.index("--model") + 1]
    assert result.hours == f"{estimate_hours(config)}, estimated"


@parametrize_results(MAIN_RESULTS)
def test_scoring_command_finds_the_test_set_of_the_quoted_scores(result, tmp_path):
    authors_scores = read_authors_scores(result.table_name)
    expected_scores = {}
    for summary in score_inputs(result, tmp_path):
        assert summary["images"] > 0
        benchmark, (test_set,) = summary["protocol"]["name"], summary["sets"]
        if benchmark not in ("gaussian", "no-reference"):
            assert summary["psnr"] > MIN_PAIRED_PSNR
        for column, score in authors_scores.items():
            prefix, _, metric = column.rpartition(":")
            if prefix == f"{benchmark}:{test_set['paper_set']}" and metric != "printed_mse":
                expected_scores.setdefault(metric, []).append(score)
    assert result.scores_by_metric == expected_scores


@parametrize_results(ABLATION_RESULTS)
def test_ablation_training_command_finds_pairs_and_matches_its_estimate(result, capsys):
    assert result.training_argv[:4] == ["python", "-m", "experiments.ablations", "train"]
    ablations.main(["list", *result.training_argv[4:]])
    commands = capsys.readouterr().out.splitlines()
    config = parse_training_config(shlex.split(commands[-1]))
    assert prepare_splits(config).training
    assert result.hours == f"{len(commands)} x {estimate_hours(config)}, estimated"


@parametrize_results(ABLATION_RESULTS)
def test_ablation_scoring_command_finds_the_test_set_of_the_quoted_scores(result):
    assert result.scoring_argv[:4] == ["python", "-m", "experiments.ablations", "collect"]
    assert result.scoring_argv[4:-1] == result.training_argv[4:-1]
    options = ablations.parse_arguments(result.scoring_argv[3:])
    assert options.table == result.table_name
    evaluation = ablations.make_evaluation_options(options, "identity")
    (test_set,) = evaluate_benchmark(evaluation)["sets"]
    column = f"{evaluation.benchmark}:{test_set['paper_set']}:psnr"
    expected_scores = [float(row[column]) for row in read_paper_table(result.table_name)]
    assert result.scores_by_metric == {"psnr": expected_scores}


def test_page_quotes_every_paper_table_and_every_score_of_the_authors_models():
    table_names = {path.stem for path in PAPER_DIRECTORY.glob("*.csv")}
    assert {result.table_name for result in MAIN_RESULTS + ABLATION_RESULTS} == table_names
    for table_name in table_names:
        quoted_scores = [
            score
            for result in MAIN_RESULTS
            for scores in result.scores_by_metric.values()
            for score in scores
            if result.table_name == table_name
        ]
        authors_scores = read_authors_scores(table_name)
        authors_scores.pop("uieb::printed_mse", None)
        assert sorted(quoted_scores) == sorted(authors_scores.values())
