"""Writes tiny datasets with the directory layouts of the public ones.

Every image is a constant gray, and an input's value is its target's plus one, so that a
mismatched pair can be detected.
"""

import itertools

import lmdb
import numpy as np
import pyvips
import scipy.io

from tests.helpers import save_image

UINT8_TO_UINT16 = 257
_gray_levels = itertools.cycle(range(10, 240, 4))


def make_constant_image(value, size=(24, 32), dtype=np.uint8):
    """Returns an RGB image of (height, width) `size`. `value` is on a scale of 255."""
    return np.full((*size, 3), value * (UINT8_TO_UINT16 if dtype == np.uint16 else 1), dtype)


def write_image_pair(root, inputs, target, size=(24, 32), scale=1, dtype=np.uint8):
    """Writes one input or a list of inputs of `size`, and a target `scale` times as large."""
    value = next(_gray_levels)
    for name in [inputs] if isinstance(inputs, str) else inputs:
        save_image(root / name, make_constant_image(value + 1, size, dtype))
    save_image(root / target, make_constant_image(value, (size[0] * scale, size[1] * scale), dtype))


def write_sidd(root):
    for scene, frame in itertools.product(("0001", "0002"), ("010", "011")):
        prefix = f"SIDD_Medium_Srgb/Data/{scene}_001_S6_00100_00060_3200_L/{scene}"
        write_image_pair(root, f"{prefix}_NOISY_SRGB_{frame}.PNG", f"{prefix}_GT_SRGB_{frame}.PNG")
    (root / "SIDD_Medium_Srgb/Scene_Instances.txt").write_text("0001")
    blocks = np.stack([make_constant_image(10 * index + 10, (24, 24)) for index in range(6)])
    blocks = blocks.reshape(2, 3, 24, 24, 3)
    for offset, prefix in enumerate(("ValidationGt", "ValidationNoisy", "BenchmarkNoisy")):
        variable = f"{prefix}BlocksSrgb"
        scipy.io.savemat(root / f"{variable}.mat", {variable: blocks + offset})


def write_gopro(root):
    for sequence in "train/GOPR0372_07_00", "train/GOPR0374_11_00", "test/GOPR0384_11_00":
        directory = root / "GOPRO_Large" / sequence
        write_image_pair(directory, "blur/000047.png", "sharp/000047.png")
        save_image(directory / "blur_gamma/000047.png", make_constant_image(0))


def write_hide(root):
    for directory, name in (
        ("train", "1fromGOPR0950.png"),
        ("test/test-close-ups", "9fromGOPR1096.MP4.png"),
        ("test/test-long-shot", "9fromGOPR1097.MP4.png"),
    ):
        write_image_pair(root / "HIDE_dataset", f"{directory}/{name}", f"GT/{name}")


def write_reside(root):
    its, ots, sots = root / "ITS", root / "OTS", root / "SOTS"
    write_image_pair(its, ["hazy/1_1_0.90179.png", "hazy/1_10_0.98796.png"], "clear/1.png")
    write_image_pair(its, "hazy/10_1_0.9.png", "clear/10.png")
    save_image(its / "trans/1_1.png", make_constant_image(0))
    hazy_names = ["haze/0025_0.8_0.04.jpg", "haze/0025_0.85_0.2.jpg"]
    write_image_pair(ots, hazy_names, "clear/0025.jpg", size=(9, 12))
    write_image_pair(sots, "outdoor/hazy/0001_0.8_0.2.jpg", "outdoor/gt/0001.png")
    save_image(sots / "indoor/hazy/1400_3.png", make_constant_image(51, (460, 620)))
    border = (10, 10), (10, 10), (0, 0)
    with_border = np.pad(make_constant_image(50, (460, 620)), border, constant_values=255)
    save_image(sots / "indoor/gt/1400.png", with_border)


def write_realsr(root, downscaled_inputs=False):
    """With `downscaled_inputs`, writes version 3, whose inputs are smaller than their targets."""
    for camera, split, scale in itertools.product(("Canon", "Nikon"), ("Train", "Test"), (2, 3, 4)):
        prefix = f"{camera}/{split}/{scale}/{camera}_001"
        size_ratio = scale if downscaled_inputs else 1
        write_image_pair(root, f"{prefix}_LR{scale}.png", f"{prefix}_HR.png", scale=size_ratio)


def write_div2k(root):
    for split, stem in ("train", "0001"), ("train", "0002"), ("valid", "0801"):
        value = next(_gray_levels)
        save_image(root / f"DIV2K_{split}_HR/{stem}.png", make_constant_image(value, (96, 108)))
        for scale in 2, 3, 4:
            save_image(
                root / f"DIV2K_{split}_LR_bicubic/X{scale}/{stem}x{scale}.png",
                make_constant_image(value + 1, (96 // scale, 108 // scale)),
            )


def write_dfwb(root):
    """Writes DIV2K, Flickr2K, WED and BSD400, and two test sets beside them."""
    write_div2k(root)
    for name in (
        "Flickr2K_HR/001001.png",
        "WED/04744.bmp",
        "BSD400/97017.jpg",
        "McMaster/1.tif",
        "CBSD68/101085.png",
    ):
        save_image(root / name, make_constant_image(100))


def write_uieb(root):
    for split, name in ("train", "100_img_.png"), ("train", "10139.png"), ("valid", "7_img_.png"):
        write_image_pair(root / "uieb" / split, f"raw-890/{name}", f"reference-890/{name}")
    save_image(root / "uieb/test/2.png", make_constant_image(9))


def write_rain(root):
    write_image_pair(root / "train/Rain13K", "input/1.jpg", "target/1.jpg")
    for name in "Rain100H", "Rain100L":
        write_image_pair(root / "test" / name, "input/1.png", "target/1.png")


def write_dpdd(root):
    directory = root / "dd_dp_dataset_png"
    for split, input_index, target_index in (
        ("train", 917, 916),
        ("train", 920, 921),
        ("val", 930, 932),
        ("test", 940, 941),
    ):
        views = [
            f"{split}_{view}/source/1P0A0{input_index}{suffix}.png"
            for view, suffix in (("c", ""), ("l", "_L"), ("r", "_R"))
        ]
        target = f"{split}_c/target/1P0A0{target_index}.png"
        write_image_pair(directory, views, target, dtype=np.uint16)
        unused_target = directory / f"{split}_l/target/1P0A0{target_index}_L.png"
        save_image(unused_target, make_constant_image(0))


def write_restormer_layout(root):
    for split, name in ("train", "a-1.png"), ("train", "a-2.png"), ("val", "a-1.png"):
        directory = root / "Datasets" / split / "GoPro"
        write_image_pair(directory, f"input_crops/{name}", f"target_crops/{name}")
    for name in "GoPro", "HIDE":
        write_image_pair(root / "Datasets/test" / name, "input/b.png", "target/b.png")


def write_basicsr_layout(root):
    write_image_pair(
        root / "DIV2K",
        "DIV2K_train_LR_bicubic/X4_sub/0001_s001.png",
        "DIV2K_train_HR_sub/0001_s001.png",
        scale=4,
    )
    write_image_pair(root / "Set5", "LRbicx4/baby.png", "GTmod12/baby.png", scale=4)
    save_image(root / "Set5/LRbicx2/baby.png", make_constant_image(0))


def write_nafnet_layout(root):
    write_image_pair(root / "SIDD/train", "input_crops/0001_s001.png", "gt_crops/0001_s001.png")
    (root / "SIDD/val").mkdir()
    for name, offset in ("input_crops", 1), ("gt_crops", 0):
        with (
            lmdb.open(str(root / f"SIDD/val/{name}.lmdb")) as database,
            database.begin(write=True) as transaction,
        ):
            for index in range(3):
                image = pyvips.Image.new_from_array(make_constant_image(20 * index + offset))
                transaction.put(f"ValidationBlocksSrgb_{index}".encode(), image.pngsave_buffer())


DATASET_WRITERS_BY_CONFIG = {
    "sidd": write_sidd,
    "gaussian": write_dfwb,
    "gopro": write_gopro,
    "reside_its": write_reside,
    "reside_ots": write_reside,
    **{f"realsr_x{scale}": write_realsr for scale in (2, 3, 4)},
    **{f"sr_x{scale}": write_div2k for scale in (2, 3, 4)},
    "uieb": write_uieb,
    "derain": write_rain,
    "dpdd": write_dpdd,
}
