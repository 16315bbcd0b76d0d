"""The table of public datasets whose names jaxrestore recognizes."""

import dataclasses
from typing import Literal

Split = Literal["train", "validation", "test"]


@dataclasses.dataclass(frozen=True)
class KnownDataset:
    """What the name of a public dataset, or of one of its subsets, implies."""

    match: Literal["word", "directory"] | None = "word"
    """How a directory name selects it as a subset: by containing its name as a word, by being
    equal to its name (for labels in reports only), or never."""
    split: Split | None = None
    """The split that its name denotes, as ITS denotes "train"."""
    is_test_set: bool = False
    """Whether its images are test images, unless their path names another split."""
    has_training_set: bool = False
    """Whether a training set has the same name as this test set."""
    is_default_subset: bool = False
    """Whether a shipped config or a protocol selects it. A user's dataset need not contain it."""
    test_subset: str | None = None
    """The test set that is also stored under the name of this training set."""
    alias_of: str | None = None
    """The name under which its scores are reported, if that is another."""
    test_image_count: int | None = None
    """The number of images behind the published scores."""


_TEST_SET = KnownDataset(is_test_set=True)

KNOWN_DATASETS: dict[str, KnownDataset] = {
    # Denoising and JPEG artifact removal
    "cbsd68": KnownDataset(is_test_set=True, test_image_count=68),
    "kodak24": KnownDataset(is_test_set=True, test_image_count=24),
    "kodak": KnownDataset(is_test_set=True, alias_of="kodak24"),
    "mcmaster": KnownDataset(is_test_set=True, is_default_subset=True, test_image_count=18),
    "urban100": KnownDataset(is_test_set=True, test_image_count=100),
    "bsd68": _TEST_SET,
    "set12": _TEST_SET,
    "live1": _TEST_SET,
    "classic5": _TEST_SET,
    "sidd": KnownDataset(match=None, test_image_count=1280),
    # Super-resolution
    "set5": _TEST_SET,
    "set14": _TEST_SET,
    "b100": _TEST_SET,
    "bsd100": _TEST_SET,
    "bsds100": _TEST_SET,
    "manga109": _TEST_SET,
    "realsr": KnownDataset(match=None, test_image_count=100),
    # Deraining
    "rain100h": KnownDataset(is_test_set=True, has_training_set=True, is_default_subset=True),
    "rain100l": KnownDataset(is_test_set=True, has_training_set=True),
    "test100": _TEST_SET,
    "test1200": _TEST_SET,
    "test2800": _TEST_SET,
    # Dehazing (RESIDE)
    "its": KnownDataset(split="train", is_default_subset=True, test_subset="indoor"),
    "ots": KnownDataset(split="train", is_default_subset=True, test_subset="outdoor"),
    "sots": KnownDataset(match=None, split="test"),
    "indoor": KnownDataset(is_default_subset=True, test_image_count=500),
    "outdoor": KnownDataset(is_default_subset=True, test_image_count=500),
    # Deblurring
    "gopro": KnownDataset(is_default_subset=True, test_image_count=1111),
    "hide": KnownDataset(is_default_subset=True, test_image_count=2025),
    "realblur": KnownDataset(),
    "dpdd": KnownDataset(match=None, test_image_count=76),
    # Underwater enhancement
    "uieb": KnownDataset(match=None, test_image_count=90),
    "c60": KnownDataset(match="directory", test_image_count=60),
    "challenging-60": KnownDataset(match="directory", alias_of="c60"),
    "uccs": KnownDataset(match="directory", test_image_count=300),
}
"""Keyed by lower-case name."""


def get_known_dataset(name: str) -> KnownDataset:
    """Returns the entry for the lower-case `name`, or for an unknown name one with no effect."""
    return KNOWN_DATASETS.get(name) or KnownDataset(match=None)
