"""Tests that a checkpoint of each config in the authors' repositories loads or is rejected.

The tables give the constructor arguments of each file in EAMamba's `configs/` (commit 478f86b) and
in PixMamba's `mmagic/configs/pixmamba/` and `mmagic/configs/mambauie/` (commit 2310869). Files
with equal arguments share a row.
"""

import jax
import numpy as np
import pytest

from jaxrestore import models
from jaxrestore.architectures import Block, EAMambaConfig, EAMambaSRConfig, PixMambaConfig
from jaxrestore.errors import InputError
from jaxrestore.models.state_dict import to_state_dict
from jaxrestore.weights.torch_import import convert_state_dict, convert_torch_config
from tests.reference_data import load_reference_state_dict, read_reference_json


def omit_keys(arguments, *keys):
    return {key: value for key, value in arguments.items() if key not in keys}


def read_reference_shapes(name):
    """Returns the keys and shapes that the authors' code gives a full-size network."""
    return {
        key: tuple(shape) for key, shape in read_reference_json(f"full_size/{name}.json").items()
    }


def make_zero_tensors(config):
    variables = models.build(config).get_variable_shapes()
    return to_state_dict(jax.tree.map(lambda x: np.broadcast_to(np.float32(0), x.shape), variables))


MAMBA = {
    "scan_type": "diagonal",
    "scan_count": 8,
    "scan_merge_method": "concate",
    "disable_z_branch": False,
    "d_state": 16,
    "d_conv": 3,
    "expand": 1,
    "conv_2d": True,
}
EAMAMBA = {
    "inp_channels": 3,
    "out_channels": 3,
    "dim": 64,
    "num_blocks": [4, 6, 6, 7],
    "num_refinement_blocks": 2,
    "ffn_expansion_factor": 2,
    "bias": False,
    "LayerNorm_type": "WithBias",
    "dual_pixel_task": False,
    "checkpoint_percentage": 0.0,
    "channel_mixer_type": "Simple",
    "mamba_cfg": MAMBA,
}
EAMAMBA_SR = omit_keys(EAMAMBA, "num_refinement_blocks") | {
    "num_blocks": [4, 4, 4, 4],
    "ffn_expansion_factor": 1,
    "mamba_cfg": MAMBA | {"d_state": 10},
}
PIXMAMBA_FINAL = {
    "type": "MM_VSSM",
    "depths": [1, 1, 1],
    "dims": 128,
    "pixel_branch": True,
    "pixel_block_num": 2,
    "pixel_bi_scan": False,
    "pixel_d_state": 12,
    "bpe": True,
    "bi_scan": True,
    "final_refine": False,
    "merge_attn": True,
    "pos_embed": True,
    "last_skip": False,
    "patch_size": 4,
    "mamba_up": True,
    "unet_down": False,
    "unet_up": False,
    "conv_down": False,
    "no_act_branch": True,
}
ABLATE_C = omit_keys(PIXMAMBA_FINAL, "bpe") | {"pixel_branch": False, "last_skip": True}
ABLATE_C_CONFIG = PixMambaConfig(pixel_branch=False, input_skip=True, pixel_position=False)
UNET_UP = {"mamba_up": False, "unet_up": True}

# Files, model name, arguments, name of the reference shapes, expected config.
PUBLISHED = [
    (
        "dehazeITS denoise derain dpdd gopro realsrx2 realsrx3 realsrx4 sidd",
        *("eamamba", EAMAMBA, "eamamba_default", EAMambaConfig()),
    ),
    (
        "dehazeOTS",
        "eamamba",
        omit_keys(EAMAMBA, "num_blocks") | {"heads": [1, 2, 4, 8]},
        *("eamamba_default", EAMambaConfig()),
    ),
    *(
        (
            f"srx{scale}",
            "eamambasr",
            EAMAMBA_SR | {"upscale": scale},
            *(f"eamamba_sr_x{scale}", EAMambaSRConfig(scale=scale)),
        )
        for scale in (2, 3, 4)
    ),
    ("final", "pixmamba", PIXMAMBA_FINAL, "pixmamba_final", PixMambaConfig()),
    (
        "ablate_a",
        "pixmamba",
        ABLATE_C | UNET_UP | {"bi_scan": False, "merge_attn": False, "no_act_branch": False},
        "pixmamba_ablate_a",
        ABLATE_C_CONFIG.changed(
            {"upsampler": "conv", "directions": 4, "attention": False, "gate": True}
        ),
    ),
    (
        "ablate_b",
        *("pixmamba", ABLATE_C | UNET_UP, "pixmamba_ablate_b"),
        ABLATE_C_CONFIG.changed({"upsampler": "conv"}),
    ),
    ("ablate_c", "pixmamba", ABLATE_C, "pixmamba_ablate_c", ABLATE_C_CONFIG),
    (
        "ablate_d",
        *("pixmamba", PIXMAMBA_FINAL | {"bpe": False}, "pixmamba_ablate_d"),
        PixMambaConfig(pixel_position=False),
    ),
]

EXP_V40 = omit_keys(PIXMAMBA_FINAL, "pixel_block_num", "pixel_bi_scan", "pixel_d_state", "bpe")
EXP_V40_CONFIG = PixMambaConfig(pixel_stages=1, pixel_states=16, pixel_position=False)

# Files in exp/, with their differences from EXP_V40 and the differences from EXP_V40_CONFIG.
RUNNABLE_EXPERIMENTS = [
    ("v25 v33 v35 v36 v37", {"dims": 96}, {"width": 96}),
    ("v26 v32", {"dims": 96, "bi_scan": False}, {"width": 96, "directions": 4}),
    (
        "v34 v39",
        {"dims": 96, "bi_scan": False, "pos_embed": False},
        {"width": 96, "directions": 4, "position": False},
    ),
    ("v38", {"dims": 96, "pos_embed": False}, {"width": 96, "position": False}),
    ("v40 v42", {}, {}),
    ("v41", {"dims": 76}, {"width": 76}),
    ("v43", UNET_UP, {"upsampler": "conv"}),
    ("v44", {"pixel_branch": False}, {"pixel_branch": False}),
    ("v45 v46", {"pixel_block_num": 3}, {"pixel_stages": 3}),
    (
        "v47 v48 v49 v50 v51",
        {"pixel_block_num": 3, "pixel_bi_scan": True},
        {"pixel_stages": 3, "pixel_directions": 2},
    ),
    (
        "v52",
        {"pixel_block_num": 2, "pixel_bi_scan": False, "pixel_d_state": 16},
        {"pixel_stages": 2},
    ),
]

# The authors' released code fails on these configs too: it never defines `final_refine`, and the
# shapes in its decoder do not match for constant `dims` or without `mamba_up` and `unet_up`. Each
# row has only the argument that makes it fail; the mambauie/ files have other constant widths too.
UNRUNNABLE_EXPERIMENTS = [
    ("v0 v1 v4 v6 v7 mambauie/seamamba", {}, "mamba_up or unet_up must be True"),
    ("v10 v11 v12 v13", {"mamba_up": False, "unet_up": False}, "mamba_up or unet_up must be True"),
    ("v2 v3 v5 v9 v27 v28 v29 v30 v31", {"final_refine": True}, "final_refine must be False"),
    ("v8 v14-v19 v21-v24", {"dims": [96] * 4}, "dims must .* double at each level"),
    ("v20", {"dims": [120] * 4}, "dims must .* double at each level"),
    ("mambauie/v1-v17,v20-v27,v31-v39", {"dims": [48] * 4}, "dims must .* double at each level"),
    ("mambauie/v18,v19,v28-v30", {"dims": [48]}, "mamba_up or unet_up must be True"),
]


def parametrize_by_files(names, rows):
    return pytest.mark.parametrize(names, [pytest.param(*row[1:], id=row[0]) for row in rows])


@parametrize_by_files(("name", "arguments", "shapes_name", "expected"), PUBLISHED)
def test_config_from_arguments_matches_published_config(name, arguments, shapes_name, expected):
    assert convert_torch_config(name, arguments, read_reference_shapes(shapes_name)) == expected


@pytest.mark.slow
@parametrize_by_files(("argument_changes", "config_changes"), RUNNABLE_EXPERIMENTS)
def test_convert_state_dict_loads_pixmamba_experiment(argument_changes, config_changes):
    expected = EXP_V40_CONFIG.changed(config_changes)
    tensors = make_zero_tensors(expected)
    # The authors' code also creates this tensor when pos_embed is False.
    tensors.setdefault("pos_embed", np.zeros((1, expected.width, 64, 64), np.float32))
    assert convert_state_dict("pixmamba", EXP_V40 | argument_changes, tensors).config == expected


@parametrize_by_files(
    ("arguments", "message"),
    [
        *UNRUNNABLE_EXPERIMENTS,
        ("same shapes, other order", PIXMAMBA_FINAL | {"bi_scan": "xs"}, "bi_scan .* got 'xs'"),
    ],
)
def test_config_from_arguments_rejects_unsupported_pixmamba(arguments, message):
    shapes = read_reference_shapes("pixmamba_final")
    shapes = {key: shape for key, shape in shapes.items() if "mu_layer" not in key}
    with pytest.raises(InputError, match=message):
        convert_torch_config("pixmamba", arguments, shapes)


REFERENCE_CASES = {
    f"{family}/{name}": case
    for family in ("eamamba", "pixmamba")
    for name, case in read_reference_json(f"{family}/cases.json").items()
}


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_config_from_arguments_infers_every_argument_that_shapes_show(name):
    case = REFERENCE_CASES[name]
    arguments = case["args"]
    shapes = {key: tensor.shape for key, tensor in load_reference_state_dict(case).items()}
    if case["model"] == "pixmamba":
        keys = ["bpe", "last_skip", "drop_path_rate"]
        if not arguments["pixel_branch"]:  # Then these have no tensors, and no effect.
            keys += ["pixel_block_num", "pixel_d_state", "pixel_bi_scan"]
        stored = {key: arguments[key] for key in keys if key in arguments}
    else:
        stored = {"mamba_cfg": {"scan_type": arguments["mamba_cfg"]["scan_type"]}}
    expected = convert_torch_config(case["model"], arguments)
    assert convert_torch_config(case["model"], stored, shapes) == expected


@pytest.mark.parametrize(("mixer", "factor"), [("gdfn", 2.66), ("ffn", 1.3)])
def test_convert_state_dict_infers_fractional_expansion_and_default_scan_order(mixer, factor):
    block = Block(curves=("2d",), directions=2, mixer=mixer, mixer_expand=factor)
    config = EAMambaConfig(width=10, depths=(1, 0, 2), refinement=0, block=block)
    # Loading compares every tensor's shape with that of the inferred network.
    inferred = convert_state_dict("eamamba", {}, make_zero_tensors(config)).config
    assert inferred.changed({"block.mixer_expand": factor}) == config


def test_convert_state_dict_loads_pixmamba_without_pixel_branch_tensors():
    config = EXP_V40_CONFIG.changed({"width": 8, "depths": (1, 1), "pixel_branch": False})
    tensors = {key: value for key, value in make_zero_tensors(config).items() if "pixel" not in key}
    assert convert_state_dict("pixmamba", {}, tensors).config == config
