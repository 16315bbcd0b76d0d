"""The pairing rules and conversions of each dataset layout."""

import dataclasses
from collections.abc import Callable

from jaxrestore.config import Layout
from jaxrestore.data import conversions
from jaxrestore.data.matching import MatchRule
from jaxrestore.data.sources import ImagePair


@dataclasses.dataclass(frozen=True)
class LayoutSpec:
    """How the images of a layout are paired and converted."""

    match_rules: tuple[MatchRule, ...] = (MatchRule.SAME_NAME, MatchRule.WITHOUT_ROLE_TOKENS)
    """Tried in order, until one matches every file."""
    convert_pair: Callable[[ImagePair], ImagePair] | None = None
    """Aligns an input with its target. It is not applied to dual-pixel views."""
    has_inputs: bool = True
    allows_upscaling: bool = False
    """Whether a benchmark's targets can be larger than its inputs."""
    bare_scales: bool = False
    """Whether a directory named 2, 3 or 4 is a scale factor."""
    has_shared_targets: bool = False
    """Whether one directory may contain the targets of every split."""
    has_view_directories: bool = False
    """Whether directories that end in _l and _r contain the left and right views."""


LAYOUTS: dict[Layout, LayoutSpec] = {
    "paired": LayoutSpec(allows_upscaling=True),
    "clean": LayoutSpec(has_inputs=False),
    "reside": LayoutSpec((MatchRule.SAME_NAME, MatchRule.PREFIX), conversions.crop_sots_border),
    "realsr": LayoutSpec(convert_pair=conversions.upscale_realsr_input, bare_scales=True),
    "hide": LayoutSpec((MatchRule.ANY_DIRECTORY,), has_shared_targets=True),
    "dpdd": LayoutSpec(
        (MatchRule.SORTED_ORDER,),
        lambda pair: pair.map_images(conversions.convert_to_uint8),
        has_view_directories=True,
    ),
}
