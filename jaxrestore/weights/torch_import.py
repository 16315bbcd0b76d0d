"""Converts the checkpoints of EAMamba's and PixMamba's authors to `Weights`.

Each constructor argument comes from the checkpoint's stored config, else from the keys and shapes
of its tensors, else from the default in the authors' code.
"""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from jaxrestore import models
from jaxrestore.architectures import EAMambaConfig, EAMambaSRConfig, PixMambaConfig
from jaxrestore.errors import InputError, require
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.plugins import ModelConfig
from jaxrestore.weights.pth import open_checkpoint
from jaxrestore.weights.serialization import Weights
from jaxrestore.weights.shapes import (
    Arguments,
    Shapes,
    infer_eamamba_arguments,
    infer_eamamba_sr_arguments,
    infer_pixmamba_arguments,
)

type Tensors = dict[str, Shaped[np.ndarray, "..."]]

_MAMBAFORMER_DEFAULTS: Arguments = {
    "inp_channels": 3,
    "out_channels": 3,
    "ffn_expansion_factor": 2.0,
    "bias": False,
    # The authors' configs spell this key LayerNorm_type, which their constructor ignores.
    "layernorm_type": "WithBias",
    "channel_mixer_type": "Simple",
    "mamba_cfg": {"scan_type": None, "disable_z_branch": False, "d_state": 16},
}
_PIXMAMBA_DEFAULTS: Arguments = {
    "d_state": 16,
    "drop_path_rate": 0.1,
    "last_skip": False,
    "bpe": False,
    "pixel_block_num": 1,
    "pixel_d_state": 16,
    "pixel_bi_scan": False,
}
_UNUSED_UNET_KEYS = ("upsample.0.weight", "upsample.0.bias")
"""With `upscale` > 1 the authors' U-Net builds this layer, but its forward pass cannot run it."""
_PIXEL_BRANCH_PREFIXES = ("pixel_pos_embed", "pre_pixel.", "post_pixel.")


def _merge_arguments(*sources: Mapping[str, Any]) -> Arguments:
    """Merges recursively. A later value takes precedence unless it is None, which means unset."""
    merged: Arguments = {}
    for source in sources:
        for key, value in source.items():
            if isinstance(merged.get(key), dict) and isinstance(value, dict):
                merged[key] = _merge_arguments(merged[key], value)
            elif value is not None or key not in merged:
                merged[key] = value
    return merged


def _require_supported(arguments: Mapping[str, Any], **supported_values: object) -> None:
    for key, expected in supported_values.items():
        value = arguments.get(key)
        require(value in (None, expected), f"{key} must be {expected!r}, got {value!r}")


def _convert_block_arguments(arguments: Arguments) -> dict[str, Any]:
    mamba = arguments["mamba_cfg"]
    _require_supported(mamba, d_conv=3, conv_2d=True, disable_z_branch=False)
    scan_type, head_count = (mamba["scan_type"] or "2d").lower(), mamba["scan_count"]
    curve = "zorder_colliding" if scan_type == "zorder" else scan_type
    merge_method = mamba["scan_merge_method"]
    return {
        "curves": (curve, "2d") if head_count == 8 else (curve,),
        "directions": 4 if head_count == 8 else head_count,
        "merge": "concat" if merge_method == "concate" else merge_method,
        "states": mamba["d_state"],
        "expand": mamba["expand"],
        "mixer": arguments["channel_mixer_type"].lower(),
        "mixer_expand": arguments["ffn_expansion_factor"],
        "bias": arguments["bias"],
        "norm_bias": arguments["layernorm_type"] != "BiasFree",
    }


def _make_eamamba_config(name: str, stored: Mapping[str, Any], shapes: Shapes) -> ModelConfig:
    infer_arguments = infer_eamamba_arguments if name == "eamamba" else infer_eamamba_sr_arguments
    inferred = infer_arguments(shapes) if shapes else {}
    arguments = _merge_arguments(_MAMBAFORMER_DEFAULTS, inferred, stored)
    fields = {
        "width": arguments["dim"],
        "depths": arguments["num_blocks"],
        "block": _convert_block_arguments(arguments),
        "in_channels": arguments["inp_channels"],
        "out_channels": arguments["out_channels"],
    }
    if name == "eamambasr":
        return EAMambaSRConfig.from_dict(fields | {"scale": arguments["upscale"]})
    fields["refinement"] = arguments["num_refinement_blocks"]
    fields["dual_pixel"] = arguments.get("dual_pixel_task", False)
    return EAMambaConfig.from_dict(fields)


def _get_pixmamba_width(dims: int | list[int]) -> int:
    if isinstance(dims, int):
        return dims
    require(
        list(dims) == [dims[0] << level for level in range(len(dims))],
        f"dims must be an integer or double at each level, got {dims}",
    )
    return dims[0]


def _make_pixmamba_config(stored: Mapping[str, Any], shapes: Shapes) -> PixMambaConfig:
    # These variants have other keys, so they are rejected before any argument is inferred.
    _require_supported(
        stored,
        final_refine=False,
        unet_down=False,
        conv_down=False,
        constrain_ss2d_expand=False,
        expand=2,
    )
    if stored.get("dims") is not None:
        stored = {**stored, "dims": _get_pixmamba_width(stored["dims"])}
    inferred = infer_pixmamba_arguments(shapes) if shapes else {}
    arguments = _merge_arguments(_PIXMAMBA_DEFAULTS, inferred, stored)
    require(
        arguments.get("mamba_up") or arguments.get("unet_up"),
        "mamba_up or unet_up must be True, got neither; the authors' code cannot run that variant",
    )
    for key in ("bi_scan", "pixel_bi_scan"):
        # "xs" has the shapes of True, but scans the rows forward and backward.
        require(arguments[key] != "xs", f"{key} must be True or False, got 'xs'")
    return PixMambaConfig(
        width=arguments["dims"],
        depths=arguments["depths"],
        patch=arguments["patch_size"],
        states=arguments["d_state"],
        drop_path=arguments["drop_path_rate"],
        directions=2 if arguments["bi_scan"] else 4,
        attention=arguments["merge_attn"],
        gate=not arguments["no_act_branch"],
        upsampler="conv" if arguments.get("unet_up") else "mamba",
        position=arguments["pos_embed"],
        input_skip=arguments["last_skip"],
        pixel_branch=arguments["pixel_branch"],
        pixel_stages=min(arguments["pixel_block_num"], len(arguments["depths"])),
        pixel_states=arguments["pixel_d_state"],
        pixel_directions=2 if arguments["pixel_bi_scan"] else 4,
        pixel_position=arguments["bpe"],
    )


def convert_torch_config(
    name: str, args: Mapping[str, Any], shapes: Shapes | None = None
) -> ModelConfig:
    """Returns the config that corresponds to the arguments of an authors' constructor.

    Args:
        name: "eamamba", "eamambasr" or "pixmamba".
        args: The constructor's keyword arguments. Unknown ones are ignored, as they are there.
        shapes: The shape of each tensor, by key. Without it, `args` must define the architecture.

    Raises:
        InputError: If `name` is unknown, or `args` selects a variant that is not implemented.
    """
    if name == "pixmamba":
        return _make_pixmamba_config(args, shapes or {})
    if name in ("eamamba", "eamambasr"):
        return _make_eamamba_config(name, args, shapes or {})
    raise InputError(f"the model's name must be eamamba, eamambasr or pixmamba, got {name!r}")


def _adapt_unused_pixmamba_tensors(config: PixMambaConfig, tensors: Tensors) -> Tensors:
    """Drops or adds the tensors that the forward pass does not read.

    The authors' code creates a component's tensors when its argument is False, but not when it is
    omitted. `PixMamba` has no `pos_embed` without `position`, and always has the pixel branch's
    input and output layers.
    """
    tensors = dict(tensors)
    if not config.position:
        tensors.pop("pos_embed", None)
    if not config.pixel_branch and "pixel_pos_embed" not in tensors:
        shallow_network = models.build(config.changed({"depths": (1, 1), "pixel_stages": 0}))
        zeros = jax.tree.map(
            lambda variable: np.broadcast_to(np.zeros((), variable.dtype), variable.shape),
            shallow_network.get_variable_shapes(),
        )
        for key, tensor in to_state_dict(zeros).items():
            if key.startswith(_PIXEL_BRANCH_PREFIXES):
                tensors.setdefault(key, tensor)
    return tensors


def convert_state_dict(
    name: str, args: Mapping[str, Any], tensors: Tensors, notes: dict[str, Any] | None = None
) -> Weights:
    """Returns the `Weights` for an authors' state dictionary.

    `name` and `args` are as for `convert_torch_config`.

    Raises:
        InputError: Also if a tensor is missing, is unexpected or has the wrong shape.
    """
    require(tensors, "the state dictionary is empty")
    config = convert_torch_config(name, args, {key: value.shape for key, value in tensors.items()})
    task = "super-resolution" if config.scale > 1 else "other"
    if isinstance(config, PixMambaConfig):
        tensors, task = _adapt_unused_pixmamba_tensors(config, tensors), "underwater"
    elif isinstance(config, EAMambaConfig):
        tensors = {key: value for key, value in tensors.items() if key not in _UNUSED_UNET_KEYS}
    return Weights.from_tensors(config, tensors, task=task, notes=notes or {})


def _parse_generator_arguments(config_source: str) -> Arguments:
    """Parses the Python source in which MMEngine stores its config, without executing it."""
    for node in ast.walk(ast.parse(config_source)):
        if (
            isinstance(node, ast.keyword)
            and node.arg == "generator"
            and isinstance(node.value, ast.Call)
        ):
            keywords = node.value.keywords
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    raise InputError("meta.cfg must contain generator=dict(...), but has none")


def read_pth(path: Path, ema: bool = True) -> Weights:
    """Reads an authors' checkpoint.

    Args:
        path: A file that EAMamba's or PixMamba's training code wrote.
        ema: Whether to read EAMamba's EMA weights, if the file has them, or its raw weights.

    Raises:
        InputError: If the file is corrupt, or its model is not supported.
    """
    with open_checkpoint(path) as archive:
        contents = archive.contents
        if "state_dict" in contents and "meta" in contents:
            arguments = _parse_generator_arguments(contents["meta"].get("cfg", ""))
            state_dict = {
                key.removeprefix("generator."): tensor
                for key, tensor in contents["state_dict"].items()
            }
            return convert_state_dict("pixmamba", arguments, archive.tensors(state_dict))
        model = contents.get("model")
        require(
            isinstance(model, dict) and "args" in model,
            "it has neither EAMamba's `model` with `args` nor PixMamba's `meta` and `state_dict`",
        )
        uses_ema = bool(ema and model.get("sd_e"))
        state_dict = {
            key.removeprefix("module."): tensor
            for key, tensor in model["sd_e" if uses_ema else "sd"].items()
        }
        return convert_state_dict(
            model["name"], model["args"], archive.tensors(state_dict), {"averaged": uses_ema}
        )
