"""A trained model, and its .safetensors file.

The tensors have the authors' keys and layouts. The header's metadata holds `format_version`,
`architecture`, `config` (JSON), `task` and `notes` (JSON, with `side` and `white` if they apply).
"""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import safetensors
import safetensors.numpy

from jaxrestore import models
from jaxrestore.config import Task
from jaxrestore.config.base import convert_value
from jaxrestore.config.constraints import Fraction, PositiveInt, SafetensorsPath
from jaxrestore.errors import InputError, require
from jaxrestore.io.files import atomic_write, to_json
from jaxrestore.models.state_dict import from_state_dict, to_state_dict
from jaxrestore.plugins import ModelConfig

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Weights:
    """A network's config and variables, with what inference needs to know of its training."""

    config: ModelConfig
    variables: models.Variables
    task: str = "other"
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Provenance, such as the training step and the validation scores."""
    train_image_size: int | None = None
    """The height and width to which every training image was resized, if any."""
    white_level: float = 1.0
    """The white level of the training images: a power of two in (0, 1]."""

    @classmethod
    def from_tensors(
        cls, config: ModelConfig, tensors: dict[str, np.ndarray], **fields: Any
    ) -> "Weights":
        """Builds `Weights` from a state dictionary. `fields` are the optional fields.

        Raises:
            InputError: If a tensor is missing, is unexpected or has the wrong shape.
        """
        # Checked first, because tracing a network with a corrupt depth could take very long.
        require(
            config.min_tensor_count <= len(tensors),
            f"expected at least {config.min_tensor_count} tensors for {config}, got {len(tensors)}",
        )
        return cls(config, from_state_dict(models.build(config), tensors), **fields)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns the tensors under the authors' keys, in PyTorch's layouts."""
        return to_state_dict(self.variables)

    def save(self, path: str | Path, half: bool = False) -> None:
        """Writes a .safetensors file atomically.

        Args:
            path: The file to write. Any other suffix raises `InputError`.
            half: Whether to store float16. The weights are float32 again when they are read.
        """
        path = convert_value(Path(path), SafetensorsPath, "path")
        config_fields = self.config.as_dict()
        image_properties = {
            "side": self.train_image_size,
            "white": None if self.white_level == 1 else self.white_level,
        }
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "architecture": config_fields.pop("kind"),
            "config": to_json(config_fields),
            "task": self.task,
            "notes": to_json(self.notes | {k: v for k, v in image_properties.items() if v}),
        }
        tensors = {key: np.array(value, order="C") for key, value in self.state_dict().items()}
        if half:
            tensors = {key: _convert_to_float16(key, value) for key, value in tensors.items()}
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))


def _convert_to_float16(key: str, tensor: np.ndarray) -> np.ndarray:
    if tensor.dtype.kind != "f":
        return tensor
    is_representable = np.all(np.abs(tensor) <= np.finfo(np.float16).max)
    require(is_representable, f"{key} has values that are too large for half precision")
    return tensor.astype(np.float16)


def check_format_version(version: int, known: int, path: Path) -> None:
    """Raises `InputError` if the format `version` of `path` is newer than `known`."""
    require(
        version <= known,
        f"{path} has format version {version}, and this release reads up to {known};"
        " upgrade jaxrestore",
    )


def read_safetensors(path: Path) -> Weights:
    """Reads a file that `Weights.save` wrote, and raises `InputError` for any other."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            require("format_version" in metadata, f"{path} was not written by jaxrestore")
            check_format_version(int(metadata["format_version"]), FORMAT_VERSION, path)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        config = ModelConfig.parse(
            json.loads(metadata["config"]) | {"kind": metadata["architecture"]}
        )
        notes = convert_value(json.loads(metadata["notes"]), dict[str, Any], "notes")
        side = convert_value(notes.pop("side", None), PositiveInt | None, "side")
        white = convert_value(
            notes.pop("white", 1), Annotated[Fraction, pydantic.Field(gt=0)], "white"
        )
        task = convert_value(metadata["task"], Task, "task")
        return Weights.from_tensors(
            config, tensors, task=task, notes=notes, train_image_size=side, white_level=white
        )
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from error
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt or incomplete ({error}); copy it again") from error


def read_notes(path: Path) -> dict[str, Any]:
    """Returns the `notes` in a file's metadata, without reading its tensors."""
    with safetensors.safe_open(path, "np") as file:
        return dict(json.loads(file.metadata()["notes"]))
