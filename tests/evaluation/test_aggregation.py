"""Runs that share a name, as one row with a mean and a standard deviation."""

import math
from pathlib import Path

import numpy as np
import pytest

from jaxrestore.evaluation import comparison, figures
from jaxrestore.evaluation.aggregation import aggregate_test_sets, make_method
from jaxrestore.evaluation.published import Column, Method
from jaxrestore.evaluation.tables import Table
from tests.evaluation.helpers import CLEAN, read_csv, read_json, run_evaluate
from tests.helpers import save_image

COLUMN = Column("sidd", "", "psnr")


@pytest.fixture
def evaluate_outputs(tmp_path, monkeypatch):
    """Returns a function that scores one directory of outputs for each constant error."""
    monkeypatch.chdir(tmp_path)
    save_image("data/CBSD68/a.png", CLEAN)

    def evaluate(errors, *flags, sigmas=(25,)):
        for error in errors:
            for factor, sigma in enumerate(sigmas, 1):
                save_image(f"error{error}/{sigma}/a.png", CLEAN + error * factor)
        outputs = [f"error{error}/{{sigma}}" for error in errors]
        run_evaluate(
            *("--benchmark", "gaussian", "--data", "data", "--sigma", *sigmas),
            *("--outputs", *outputs, *flags),
        )

    return evaluate


def compute_psnr_statistics(errors):
    scores = 20 * np.log10(255 / np.array(errors))
    return pytest.approx((scores.mean(), scores.std(ddof=1)))


def make_summaries(*scores, **fields):
    return [{"sets": [{"set": "sidd", "psnr": score, **fields}]} for score in scores]


def test_evaluate_averages_shared_name_in_every_table_format(evaluate_outputs, capsys):
    evaluate_outputs([1, 8, 2, 4], "--names", "A", "B", "A", "A", "--table", "t.csv", "t.tex")
    lines = capsys.readouterr().out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert [row[:2] + row[4:5] for row in (cells[0], *cells[2:5])] == [
        ["Method", "Runs", "cbsd68 sigma 25 PSNR"],
        ["EAMamba (published)", "-", "31.81"],
        ["A", "3", "42.11 ± 6.02†"],
        ["B", "1", "30.07†"],
    ]
    assert "sample standard deviation" in lines[6]
    latex = Path("t.tex").read_text()
    assert r"A & 3 & - & - & 42.11 $\pm$ 6.02$^\dagger$ &" in latex
    assert r"\begin{tabular}{lrrrrr}" in latex
    assert latex.isascii()
    published, averaged, single = read_csv(Path("t.csv"))
    heading = "cbsd68 sigma 25 PSNR"
    statistics = float(averaged[heading]), float(averaged[f"{heading} std"])
    assert statistics == compute_psnr_statistics([1, 2, 4])
    assert [row["Runs"] for row in (published, averaged, single)] == ["", "3", "1"]
    assert single[f"{heading} std"] == ""


def test_evaluate_applies_single_name_to_all_runs_and_separates_sigmas(evaluate_outputs):
    flags = "--names", "A", "--json", "all.json", "--sheets", "sheets"
    evaluate_outputs([1, 3], *flags, sigmas=(15, 50))
    report = read_json(Path("all.json"))
    assert [result["method"] for result in report["results"]] == ["A"] * 4
    (method,) = report["methods"]
    assert method["method"] == "A"
    assert {
        entry["set"]: (entry["runs"], (entry["mean"]["psnr"], entry["std"]["psnr"]))
        for entry in method["sets"]
    } == {
        "cbsd68 sigma 15": (2, compute_psnr_statistics([1, 3])),
        "cbsd68 sigma 50": (2, compute_psnr_statistics([2, 6])),
    }
    assert [row["run"] for row in read_csv(Path("all.csv"))] == [
        f"A #{number} sigma {sigma}" for number in (1, 2) for sigma in (15, 50)
    ]
    assert len(list(Path("sheets").rglob("*.sheet.png"))) == 4


def test_evaluate_draws_first_run_of_shared_name(evaluate_outputs, monkeypatch):
    saved = []
    monkeypatch.setattr(comparison, "save_figure", lambda figure, _: saved.append(figure))
    evaluate_outputs([1, 2, 4], "--names", "A", "A", "B", "--figure", "figure.png")
    titles = [axes.get_title().partition(" dB")[0] for axes in saved[0].axes]
    captions = [title for title in titles if "\n" in title]
    assert captions == ["A (run 1 of 2)\n48.13", "B\n36.09"]


def test_plot_scores_against_cost_draws_error_bar_only_for_several_runs():
    methods = [
        Method("A", {COLUMN: 30}, flops=2, run_counts={COLUMN: 3}, stds={COLUMN: 0.5}),
        Method("B", {COLUMN: 31}, flops=4, run_counts={COLUMN: 1}),
    ]
    (axes,) = figures.plot_scores_against_cost(Table(methods, [COLUMN]), "flops").axes
    (error_bar,) = axes.collections
    np.testing.assert_allclose(error_bar.get_segments(), [[[2, 29.5], [2, 30.5]]])


def test_table_selects_best_by_mean_and_shows_range_of_run_counts():
    other = Column("sidd", "other", "psnr")
    methods = [
        Method("A", {COLUMN: 31, other: 5}, run_counts={COLUMN: 3, other: 1}, stds={COLUMN: 2}),
        Method("B", {COLUMN: 30}, run_counts={COLUMN: 1}),
    ]
    latex = Table(methods, [COLUMN, other]).to_latex()
    assert r"A & 1 to 3 & \textbf{31.00 $\pm$ 2.00} & 5.00 \\" in latex


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((30.0,), (30, None)),
        ((30.0, 32.0), (31, math.sqrt(2))),
        ((30.0, math.inf), (math.inf, None)),
        ((-math.inf, math.inf), (None, None)),
        ((30.0, None), (None, None)),
    ],
)
def test_aggregate_test_sets_omits_undefined_statistics(scores, expected):
    (aggregate,) = aggregate_test_sets(make_summaries(*scores), ["psnr"])
    assert (aggregate["mean"]["psnr"], aggregate["std"]["psnr"]) == pytest.approx(expected)


def test_make_method_keeps_caveat_of_any_run():
    summaries = [
        *make_summaries(30.0, paper_set="", not_comparable=[]),
        *make_summaries(31.0, 32.0, paper_set="", not_comparable=["tiled"]),
    ]
    method = make_method("A", "sidd", aggregate_test_sets(summaries, ["psnr"]), [])
    assert (method.scores, method.caveats) == ({COLUMN: 31}, {COLUMN: ["tiled"]})


def test_make_method_averages_time_and_omits_costs_of_different_models(caplog):
    cost = {"params": 1.0, "flops": 2.0, "seconds": 3.0}
    method = make_method("A", "sidd", [], [cost, cost | {"seconds": 5.0}])
    assert (method.params, method.flops, method.seconds, caplog.text) == (1, 2, 4, "")
    method = make_method("A", "sidd", [], [cost, cost | {"flops": 8.0}])
    assert (method.params, method.flops, method.seconds) == (None, None, None)
    assert "The models named A differ in size" in caplog.text
