"""Finding and reading a benchmark's images."""

import pytest

import jaxrestore
from jaxrestore.data.sources import ImagePair
from jaxrestore.errors import InputError
from jaxrestore.evaluation.cases import infer_subset
from tests.evaluation.helpers import run_evaluate
from tests.helpers import make_random_image, save_image


def test_find_cases_rejects_targets_for_no_reference(tmp_path):
    with pytest.raises(InputError, match="--data or --inputs"):
        run_evaluate("--model", "identity", "--benchmark", "no-reference", "--targets", tmp_path)


def test_find_cases_rejects_inputs_for_gaussian(tmp_path):
    with pytest.raises(InputError, match="--outputs"):
        jaxrestore.score("identity", "gaussian", sigma=5, inputs=tmp_path, targets=tmp_path)


def test_find_cases_resolves_no_reference_inputs_under_data(tmp_path, score):
    for name in "dives/a.png", "dives/b.png", "other/c.png":
        save_image(tmp_path / "data" / name, make_random_image(24, 24))
    assert score("no-reference", "--inputs", "dives")["images"] == 2


@pytest.mark.parametrize("flags", [("gaussian", "--sigma", 25), ("no-reference",)], ids=str)
def test_find_cases_selects_any_directory_as_subset_or_raises(tmp_path, score, flags):
    directories = "CBSD68", "mine/Summer", "mine/Summer", "mine/winter", "train"
    for index, directory in enumerate(directories):
        save_image(tmp_path / f"data/{directory}/{index}.png", make_random_image(24, 24))
    image_counts = {"cbsd68": 1, "summer": 2, "mine": 3, "mine/winter/": 1, "train": 1}
    for subset, expected in image_counts.items():
        assert score(*flags, "--subset", subset)["images"] == expected
    assert score(*flags, "--subset", "cbsd68", data=tmp_path / "data/CBSD68")["images"] == 1
    with pytest.raises(InputError, match="no subset cbsd86; did you mean cbsd68"):
        score(*flags, "--subset", "cbsd86")
    with pytest.raises(InputError, match="no subset mcmaster"):
        score(*flags, "--subset", "mcmaster")


@pytest.mark.parametrize("benchmark", ["paired", "uieb"])
def test_read_case_rejects_pair_that_differs_in_alpha(tmp_path, score, benchmark):
    pixels = make_random_image(24, 24, channels=4)
    for role in "input", "target":
        save_image(tmp_path / "data" / role / "a.png", pixels)
    assert score(benchmark)["images"] == 1
    pixels[..., 3] //= 2
    save_image(tmp_path / "data/target/a.png", pixels)
    with pytest.raises(InputError, match="differ in an alpha or fourth channel"):
        score(benchmark)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("Kodak/a.png", "kodak24"),
        ("challenging-60/a.png", "c60"),
        ("CBSD68/Set5_HR/a.png", "set5"),
        ("UCCS/blue/a.png", "uccs"),
        ("SIDD/uccs_copy/a.png", ""),
    ],
)
def test_infer_subset_returns_innermost_known_test_set(path, expected):
    assert infer_subset(ImagePair(path, (), None), root=None) == expected
