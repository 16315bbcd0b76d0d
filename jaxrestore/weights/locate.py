"""Resolves a model's name, path or Hugging Face repository to its weights."""

import os
import re
from pathlib import Path

from jaxrestore.bundled import WEIGHTS_DIRECTORY
from jaxrestore.errors import InputError, require
from jaxrestore.weights.serialization import Weights, read_safetensors
from jaxrestore.weights.torch_import import read_pth

WEIGHTS_FILE = "model.safetensors"
"""The file name of the weights in a training workdir and in a Hugging Face repository."""

_SUFFIXES = (".safetensors", ".pth", ".pt")


def _download_weights(repository: str) -> Path:
    import huggingface_hub

    name, _, revision = repository.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(name, WEIGHTS_FILE, revision=revision or None))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is no local path, and the Hugging Face repository {name} gave no"
            f" {WEIGHTS_FILE}: {reason}"
        ) from error


def resolve_weights_path(model: str | os.PathLike[str]) -> Path:
    """Returns the weights file of `model`, and downloads it if `model` names a repository.

    Raises:
        InputError: If `model` is not a file, a workdir, a bundled model or a repository.
    """
    path = Path(model).expanduser()
    bundled = {file.stem: file for file in WEIGHTS_DIRECTORY.glob("*.safetensors")}
    if path.is_dir() and (model not in bundled or (path / WEIGHTS_FILE).exists()):
        require(
            (path / WEIGHTS_FILE).is_file(),
            f"{path} has no {WEIGHTS_FILE}; training writes one at its first checkpoint",
        )
        return path / WEIGHTS_FILE
    if path.is_file():
        return path
    if isinstance(model, str):
        if model in bundled:
            return bundled[model]
        # A mistyped local path should not be sent to the network as a repository's name.
        looks_local = path.parent.exists() or path.suffix in _SUFFIXES
        if model.startswith("hf:") or (
            not looks_local and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", model)
        ):
            return _download_weights(model.removeprefix("hf:"))
    raise InputError(
        f"there is no model {model}; give a .safetensors or .pth file, a training workdir, a"
        f" Hugging Face repository (owner/name), or a bundled model: {', '.join(bundled)}"
    )


def load_weights(model: str | os.PathLike[str], ema: bool = True) -> Weights:
    """Reads `locate(model)`. `ema=False` reads an authors' EAMamba checkpoint's raw weights."""
    path = resolve_weights_path(model)
    if path.suffix.lower() != ".safetensors":
        return read_pth(path, ema)
    require(ema, f"{path} holds one set of weights; only the authors' .pth files have raw ones too")
    return read_safetensors(path)
