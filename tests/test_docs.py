"""The manual's examples run, and its links resolve."""

import re
import shlex
import shutil

import pytest

from jaxrestore import cli
from jaxrestore.io import image_reader
from jaxrestore.models import scan_orders
from tests.helpers import (
    OPTIMIZED_XLA_ENV,
    PHOTO_PATH,
    REPOSITORY_ROOT,
    read_metric_rows,
    run_module,
)

PAGES = [REPOSITORY_ROOT / name for name in ("README.md", "CONTRIBUTING.md")]
PAGES += sorted((REPOSITORY_ROOT / "docs").glob("*.md"))


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_working_examples_and_links(page, monkeypatch):
    monkeypatch.setattr(scan_orders, "_CURVES", dict(scan_orders._CURVES))
    for code in find_code_blocks(page, "python"):
        exec(code, {})
    for arguments in find_commands(page):
        if "--config" in arguments and {"train", "jaxrestore.train"} & set(arguments):
            assert cli.parse_config(arguments[arguments.index("--config") :], "train", "").steps > 0
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.slow
def test_readme_commands_run_without_warnings(tmp_path):
    """CI runs the third, which is the tests themselves."""
    restore, train, test = (
        arguments for arguments in find_commands(PAGES[0]) if arguments[:2] == ["uv", "run"]
    )
    assert shlex.join(test) in (REPOSITORY_ROOT / ".ci/run").read_text()
    shutil.copytree(PHOTO_PATH.parent.parent, tmp_path / "configs/photos")
    options = {"cwd": tmp_path, "env": OPTIMIZED_XLA_ENV | {"JAX_PLATFORMS": ""}}
    output = run_module(*restore[2:], **options) + run_module(*train[4:], **options)
    assert "CUDA" not in output
    assert "warning" not in output.lower()
    assert image_reader.read_image(tmp_path / "restored/validation/chelsea.webp").pixels.shape == (
        300,
        451,
        3,
    )
    last = read_metric_rows(tmp_path / "runs/demo")[-1]
    assert last["val_psnr"] - last["val_input_psnr"] >= 6
    assert image_reader.read_image(tmp_path / "runs/demo/comparison.png").pixels.shape[0] == 300
