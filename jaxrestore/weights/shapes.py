"""Infers the authors' constructor arguments from the keys and shapes of a state dictionary."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from jaxrestore.errors import InputError

type Shapes = Mapping[str, tuple[int, ...]]
type Arguments = dict[str, Any]

_MAX_FACTOR_DECIMALS = 6


def _get_shape(shapes: Shapes, key: str) -> tuple[int, ...]:
    if key not in shapes:
        raise InputError(f"the weights lack {key}")
    return shapes[key]


def _count_children(shapes: Shapes, module: str) -> int:
    """Returns the number of numbered submodules of `module`, such as "latent.0" and "latent.1"."""
    pattern = re.compile(rf"{re.escape(module)}\.(\d+)\.")
    return len({match[1] for key in shapes if (match := pattern.match(key))})


def _count_blocks_per_layer(shapes: Shapes) -> list[int]:
    layer_count = _count_children(shapes, "layers")
    return [_count_children(shapes, f"layers.{index}.blocks") for index in range(layer_count)]


def _infer_expansion_factor(hidden_by_width: Mapping[int, int]) -> float:
    """Returns the shortest decimal for which `int(width * factor) == hidden` in every block."""
    lower_bound = max(hidden / width for width, hidden in hidden_by_width.items())
    for decimals, round_to_int in itertools.product(
        range(_MAX_FACTOR_DECIMALS + 1), (math.floor, math.ceil)
    ):
        factor: float = round_to_int(lower_bound * 10**decimals) / 10**decimals
        if all(int(width * factor) == hidden for width, hidden in hidden_by_width.items()):
            return factor
    return lower_bound


def _infer_mixer_arguments(shapes: Shapes, blocks: list[str]) -> Arguments:
    mixer = f"{blocks[0]}.ffn"
    if f"{mixer}.conv1.weight" in shapes:
        return {"channel_mixer_type": "CCA"}
    if f"{mixer}.project_in.weight" not in shapes:
        return {"channel_mixer_type": "None"}
    projected_channels = shapes[f"{mixer}.project_in.weight"][0]
    if f"{mixer}.dwconv.weight" in shapes:
        mixer_type = "GDFN"
    elif _get_shape(shapes, f"{mixer}.project_out.weight")[1] == projected_channels:
        mixer_type = "FFN"
    else:
        mixer_type = "Simple"
    branch_count = 2 if mixer_type == "GDFN" else 1
    weight_shapes = [_get_shape(shapes, f"{block}.ffn.project_in.weight") for block in blocks]
    hidden_by_width = {shape[1]: shape[0] // branch_count for shape in weight_shapes}
    return {
        "channel_mixer_type": mixer_type,
        "ffn_expansion_factor": _infer_expansion_factor(hidden_by_width),
    }


def _infer_mambaformer_arguments(shapes: Shapes) -> Arguments:
    suffix = ".mamba.A_logs"
    blocks = [key.removesuffix(suffix) for key in shapes if key.endswith(suffix)]
    if not blocks:
        return {}
    mamba = f"{blocks[0]}.mamba"
    width, inner_channels = _get_shape(shapes, f"{mamba}.out_proj.weight")
    head_count, _, head_channels = _get_shape(shapes, f"{mamba}.x_proj_weight")
    conv_shape = _get_shape(shapes, f"{mamba}.conv.weight")
    is_split_among_heads = head_count * head_channels == inner_channels
    return _infer_mixer_arguments(shapes, blocks) | {
        "layernorm_type": "WithBias" if f"{blocks[0]}.norm1.body.bias" in shapes else "BiasFree",
        "mamba_cfg": {
            "scan_count": head_count,
            "scan_merge_method": "concate" if is_split_among_heads else "add",
            "disable_z_branch": _get_shape(shapes, f"{mamba}.in_proj.weight")[0] == inner_channels,
            "d_state": shapes[f"{mamba}.A_logs"][-1],
            "d_conv": conv_shape[-1],
            "conv_2d": len(conv_shape) == 4,
            "expand": inner_channels / width,
        },
    }


def infer_eamamba_arguments(shapes: Shapes) -> Arguments:
    """Returns the arguments of the authors' `EAMamba`, except the scan order."""
    width, in_channels, *_ = _get_shape(shapes, "patch_embed.proj.weight")
    encoder_count = sum(bool(re.fullmatch(r"down\d+_\d+\.body\.0\.weight", key)) for key in shapes)
    levels = [*(f"encoder_level{index + 1}" for index in range(encoder_count)), "latent"]
    return _infer_mambaformer_arguments(shapes) | {
        "dim": width,
        "inp_channels": in_channels,
        "out_channels": _get_shape(shapes, "output.weight")[0],
        "num_blocks": [_count_children(shapes, level) for level in levels],
        "num_refinement_blocks": _count_children(shapes, "refinement"),
        "bias": "output.bias" in shapes,
        "dual_pixel_task": "skip_conv.weight" in shapes,
    }


def infer_eamamba_sr_arguments(shapes: Shapes) -> Arguments:
    """Returns the arguments of the authors' `EAMambaSR`, except the scan order."""
    width, in_channels, *_ = _get_shape(shapes, "conv_first.weight")
    # Each stage is a convolution to factor**2 * width channels, followed by a pixel shuffle.
    stage_factors = [
        math.isqrt(shape[0] // width)
        for key, shape in shapes.items()
        if re.fullmatch(r"upsample\.\d+\.weight", key)
    ]
    return _infer_mambaformer_arguments(shapes) | {
        "dim": width,
        "inp_channels": in_channels,
        "out_channels": _get_shape(shapes, "conv_last.weight")[0],
        "num_blocks": _count_blocks_per_layer(shapes),
        "bias": "conv_last.bias" in shapes,
        "upscale": math.prod(stage_factors),
    }


def infer_pixmamba_arguments(shapes: Shapes) -> Arguments:
    """Returns the arguments of the authors' `VSSM`, except `bpe`, `last_skip` and drop rates."""
    width, _, patch_size, _ = _get_shape(shapes, "patch_embed.proj.weight")
    scan = "layers.0.blocks.0.self_attention"
    direction_count, _, inner_channels = _get_shape(shapes, f"{scan}.x_proj_weight")
    pixel_stage_count = _count_children(shapes, "pixel_layers")
    arguments = {
        "dims": width,
        "depths": _count_blocks_per_layer(shapes),
        "patch_size": patch_size,
        "d_state": _get_shape(shapes, f"{scan}.A_logs")[-1],
        "bi_scan": direction_count == 2,
        "merge_attn": f"{scan}.attn.norm.weight" in shapes,
        "no_act_branch": _get_shape(shapes, f"{scan}.in_proj.weight")[0] == inner_channels,
        "mamba_up": _count_children(shapes, "layers_up.0.mu_layer.blocks") > 0,
        "unet_up": _count_children(shapes, "layers_up.0.conv.double_conv") > 0,
        "pos_embed": "pos_embed" in shapes,
        "pixel_branch": pixel_stage_count > 0,
    }
    if pixel_stage_count:
        pixel_scan = "pixel_layers.0.blocks.0.self_attention"
        arguments |= {
            "pixel_block_num": pixel_stage_count,
            "pixel_d_state": _get_shape(shapes, f"{pixel_scan}.A_logs")[-1],
            "pixel_bi_scan": _get_shape(shapes, f"{pixel_scan}.x_proj_weight")[0] == 2,
        }
    return arguments
