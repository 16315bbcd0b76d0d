"""No command replaces one of its inputs."""

import importlib
import shutil
from pathlib import Path

import pytest

from jaxrestore.errors import InputError
from tests.helpers import STORED_DIRECTORY, make_random_image, save_image

EVALUATE = "evaluate --benchmark paired --model identity"
TRAIN = "train --config config.py --steps 1 --workdir ."


@pytest.fixture(autouse=True)
def _create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "input/1.png", "target/1.png", "train/input/2.png", "train/target/2.png":
        save_image(f"data/{name}", make_random_image(24, 24))
    save_image("theirs/1.png", make_random_image(24, 24))
    Path("pairs.csv").write_text("data/input/1.png,data/target/1.png\n")
    Path("plugin.py").write_text("value = 1\n")
    Path("config.py").write_text("from jaxrestore.config import Config\nconfig = Config()\n")
    shutil.copy(STORED_DIRECTORY / "v1/model.safetensors", "weights.safetensors")


def run_command(command):
    name, *arguments = command.split()
    return importlib.import_module(f"jaxrestore.{name}").main(arguments)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("command", "output", "protected"),
    [
        (f"{EVALUATE} --inputs pairs.csv --table out.csv", "out.csv", "pairs.csv"),
        (f"{EVALUATE} --inputs pairs.csv --csv out.csv", "out.csv", "pairs.csv"),
        (f"{EVALUATE} --inputs pairs.csv --figure out.png", "out.png", "data/target/1.png"),
        (f"{EVALUATE} --data data --plot out.png", "out.png", "data/train/input/2.png"),
        (f"{EVALUATE} --data data --outputs theirs --figure out.png", "out.png", "theirs/1.png"),
        (f"{EVALUATE} --data data --plugin plugin.py --json out.json", "out.json", "plugin.py"),
        (f"{EVALUATE} --data data --sheets .", "1.png.sheet.png", "data/input/1.png"),
        (f"{EVALUATE} weights.safetensors --data data --json out", "out", "weights.safetensors"),
        (
            "evaluate --benchmark sidd --model weights.safetensors --data data --submission out",
            "out",
            "weights.safetensors",
        ),
        ("erf --model denoise-small --data data --output out.png", "out.png", "data/input/1.png"),
        ("profile --config config.py --json out.json", "out.json", "config.py"),
        (
            "convert weights.safetensors out.safetensors --overwrite",
            "out.safetensors",
            "weights.safetensors",
        ),
        (
            "export --model weights.safetensors --size 8 8 --overwrite --output out.jax",
            "out.jax",
            "weights.safetensors",
        ),
        (f"{TRAIN} --data.inputs pairs.csv", "validation_inputs.txt", "pairs.csv"),
        (f"{TRAIN} --data.root data", "comparison.png", "data/train/input/2.png"),
        (
            f"{TRAIN} --data.root data --init-from weights.safetensors",
            "best_psnr.safetensors",
            "weights.safetensors",
        ),
    ],
)
def test_output_linked_to_input_raises(command, output, protected, link):
    link(Path(output), protected)
    content, paths = Path(protected).read_bytes(), set(Path().rglob("*"))
    with pytest.raises(InputError, match=f"would replace the input .*{Path(protected).name}"):
        run_command(command)
    assert (Path(output).read_bytes(), set(Path().rglob("*"))) == (content, paths)


@pytest.mark.parametrize("output", ["pairs.csv", "missing/../pairs.csv"])
def test_output_with_path_of_input_raises(output):
    with pytest.raises(InputError, match="would replace the input"):
        run_command(f"{EVALUATE} --inputs pairs.csv --table {output}")


def test_earlier_results_are_replaced():
    Path("data/table.md").write_text("earlier")
    save_image("data/figure.png", make_random_image(8, 8))
    run_command(f"{EVALUATE} --data data --table data/table.md --figure data/figure.png")
    assert "PSNR" in Path("data/table.md").read_text()
