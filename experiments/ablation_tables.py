"""The rows of the papers' ablation tables, each as flags of `jaxrestore train`."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Variant:
    """One row of an ablation table."""

    name: str
    """The name of its run directory."""
    flags: str
    """Overrides of the table's config, separated by spaces."""
    paper_label: str | None
    """The row's label in the paper's table, or None if the paper has no such row."""


class AblationTable(NamedTuple):
    """The shipped config that a table trains by default, and the table's rows."""

    config_name: str
    variants: list[Variant]


def _make_scan_variant(paper_label: str, curves: str, name: str | None = None) -> Variant:
    return Variant(name or curves, f"--model.block.curves {curves}", paper_label)


def _make_mixer_variant(paper_label: str, mixer: str) -> Variant:
    return Variant(mixer, f"--model.block.mixer {mixer}", paper_label)


_EMNET_FLAGS = "--model.no-pixel-branch --model.input-skip"
# The authors released no U-Net. This one is within 5% of the published parameter and FLOP counts.
_UNET_FLAGS = "--model.block resblock --model.width 64 --model.patch 2 --model.depths 4 1 1"
_ZORDER = "zorder_colliding"

TABLES = {
    "eamamba-6": AblationTable(
        "sidd",
        [
            _make_scan_variant("2D", "2d"),
            _make_scan_variant("Diagonal", "diagonal"),
            _make_scan_variant("Zigzag", "zigzag"),
            _make_scan_variant("Z-order", _ZORDER),
            _make_scan_variant("Hilbert", "hilbert"),
            _make_scan_variant("All-around", "diagonal 2d", "all-around"),
        ],
    ),
    # The paper also trains this table with realsr_x4, gopro and reside_its.
    "eamamba-7": AblationTable(
        "sidd",
        [
            _make_scan_variant("2D + Diagonal", "diagonal 2d", "2d+diagonal"),
            _make_scan_variant("2D + Z-order", f"{_ZORDER} 2d", f"2d+{_ZORDER}"),
            _make_scan_variant("2D + Hilbert", "hilbert 2d", "2d+hilbert"),
            _make_scan_variant(
                "2D + Diagonal + Z-order", f"diagonal {_ZORDER} 2d", f"2d+diagonal+{_ZORDER}"
            ),
        ],
    ),
    "eamamba-8": AblationTable(
        "gaussian",
        [
            Variant("2dss", "--model.block.curves 2d --model.block.merge add", None),
            # The baseline's published size implies eight directions, although the text says four.
            Variant("2dss-8-directions", "--model.block.merge add", "Baseline"),
            Variant("mhssm", "--model.block.curves 2d", "+ MHSSM"),
            Variant("all-around", "", "+ all-around scan"),
        ],
    ),
    "eamamba-9": AblationTable(
        "gaussian",
        [
            _make_mixer_variant("None", "none"),
            _make_mixer_variant("FFN", "ffn"),
            _make_mixer_variant("GDFN", "gdfn"),
            _make_mixer_variant("Simple FFN", "simple"),
            _make_mixer_variant("CA", "cca"),
        ],
    ),
    "pixmamba-3": AblationTable(
        "uieb",
        [
            Variant(
                "unet", f"{_EMNET_FLAGS} --model.upsampler conv {_UNET_FLAGS}", "U-Net (ResBlock)"
            ),
            Variant("emnet", f"{_EMNET_FLAGS} --model.upsampler conv", "EMNet"),
            Variant("mub", _EMNET_FLAGS, "+ MUB"),
            Variant("pixnet", "--model.no-pixel-position", "+ PixNet"),
            Variant("bpe", "", "+ BPE"),
        ],
    ),
}
"""By the name of the table's CSV file in jaxrestore/evaluation/papers."""

_SHORT_RUN_FLAGS = (
    "--optimizer.name muon --optimizer.lr 3e-3 --optimizer.weight-decay 0.05 --optimizer.ema 0.99"
    " --schedule.warmup 0.03 --schedule.hold 0.1 --compute.no-remat --data.threads 1"
    " --validation.holdout 8 --validation.every 100000"
)
_DENOISING_FLAGS = "--steps 1000 --batch 4 --crop 48 --loss psnr --optimizer.clip 30 --zero-output"
_SMALL_EAMAMBA_FLAGS = "--model.width 32 --model.depths 1 2 2 --model.refinement 0"
_SMALL_NAFNET_FLAGS = (
    "--plugin nafnet --model nafnet --model.encoder 1 2 --model.middle 2 --model.decoder 1 2"
)
_UNDERWATER_FLAGS = "--steps 600 --batch 8 --crop 64 --data.resize 64"


def _reduce_variant(variant: Variant, *flags: str) -> Variant:
    return dataclasses.replace(variant, flags=" ".join((variant.flags, _SHORT_RUN_FLAGS, *flags)))


REDUCED_VARIANTS = {
    "eamamba-8": [
        *(
            _reduce_variant(variant, _DENOISING_FLAGS, _SMALL_EAMAMBA_FLAGS)
            for variant in TABLES["eamamba-8"].variants
        ),
        # NAFNet's 1,600 steps take no longer than the 1,000 of the all-around variant.
        _reduce_variant(
            Variant("nafnet", _SMALL_NAFNET_FLAGS, None), _DENOISING_FLAGS, "--steps 1600"
        ),
    ],
    "pixmamba-3": [
        _reduce_variant(
            variant, _UNDERWATER_FLAGS, f"--model.width {16 if variant.name == 'unet' else 32}"
        )
        for variant in TABLES["pixmamba-3"].variants
    ],
}
"""The rows of `--reduced`: small networks and short runs, for a CPU."""
