"""Comparisons of several methods in one command."""

import math

import pytest

from jaxrestore.errors import InputError
from jaxrestore.io.image_reader import read_image
from tests.evaluation.helpers import CLEAN, ONE_LEVEL_PSNR, read_csv, read_json, run_evaluate
from tests.helpers import save_image


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_compare_methods_writes_tables_and_figures(identity_model_path, tmp_path, capsys):
    for name in "CBSD68/a.png", "Kodak24/b.png":
        save_image(f"data/{name}", CLEAN)
        for sigma in 15, 50:
            save_image(f"s{sigma}/{name}", CLEAN + sigma // 10)
    run_evaluate(
        *("--benchmark", "gaussian", "--data", "data", "--sigma", 15, 50),
        *("--model", identity_model_path, "--outputs", "s{sigma}", "--names", "=a|b", "$x^$"),
        *("--published", "--table", "t.md", "t.csv", "t.tex", "--json", "all.json"),
        *("--figure", "figure.png", "--show", "b", "--plot", "plot.png"),
    )
    markdown = (tmp_path / "t.md").read_text()
    assert capsys.readouterr().out == markdown
    assert "48.13†" in markdown
    rows = {row["Method"]: row for row in read_csv(tmp_path / "t.csv")}
    assert rows["FFDNet"]["kodak24 sigma 50 PSNR"] == "28.98"
    assert float(rows["$x^$"]["cbsd68 sigma 15 PSNR"]) == pytest.approx(ONE_LEVEL_PSNR)
    assert float(rows["$x^$"]["cbsd68 sigma 50 PSNR"]) == pytest.approx(20 * math.log10(255 / 5))
    assert "cbsd68 sigma 15 PSNR" in rows["$x^$"]["Not comparable in"]
    assert "kodak24 sigma 15 PSNR" in rows["Restormer"]["Best in"]
    assert float(rows["./=a|b"]["FLOPs (G)"]) > 0
    assert "Runs" not in rows["$x^$"]
    report = read_json(tmp_path / "all.json")
    assert (list(report), len(report["results"])) == (["results"], 4)
    assert len(read_csv(tmp_path / "all.csv")) == 8
    for name in "figure.png", "plot.png":
        assert read_image(tmp_path / name).pixels.std() > 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--model or --outputs"),
        (["--model", "a", "b", "c", "--names", "x", "y"], "needs 3 names"),
        (["--model", "a", "a"], "a is listed 2 times"),
        (["--outputs", "a", "b", "a/", "--names", "x"], "a is listed 2 times as x"),
        (["--outputs", "a", "--sigma", 1, 2], "{sigma}"),
        (["--model", "a", "--table", "t.xls"], r"\.md or \.csv or \.tex"),
        (["--model", "a", "--plot", "p.bmp"], r"\.png or \.pdf or \.svg"),
        (["--model", "a", "--scale", 0], "scale cannot be 0"),
        (["--model", "a", "--zoom", 0, 0, 0], "zoom cannot be .* greater than 0"),
        (["--model", "a", "--json", "t.json", "--table", "t.csv"], "would both be written to"),
    ],
)
def test_evaluate_rejects_invalid_options_before_scoring(flags, message):
    with pytest.raises(InputError, match=message):
        run_evaluate("--benchmark", "gaussian", *flags)
