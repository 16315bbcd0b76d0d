"""Infers an image's role, split, scale factor and subset from its directory and file names."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from jaxrestore.data.known_datasets import KNOWN_DATASETS, KnownDataset, Split, get_known_dataset

Role = Literal["input", "target", "left", "right"]
"""An image's function in a pair. "left" and "right" are the views of a dual-pixel input."""

_DIRECTORY_ROLE_PATTERNS: dict[Role, str] = {
    "input": (
        r"(input|nois[ey]|lq|lr|degraded|source)s?(_crops)?|inputc(_crops)?|noisy\d+"
        r"|blur(r?y|red)?|ha(zy|ze)|rainy?|raw(-890)?|a|test-(close-ups|long-shot)"
        r"|(\w+_)?lr_bicubic(_x\d)?(_sub)?|lrbicx\d"
    ),
    "target": (
        r"(target|gt|hq|clean|reference|label)s?(_crops)?|sharp|clear|norain|reference-890"
        r"|gtr_a|ground_?truth|original_png|(\w+_)?hr(_sub)?|gtmod12"
    ),
    "left": r"inputl(_crops)?",
    "right": r"inputr(_crops)?",
}
_FILE_ROLE_TOKENS: dict[Role, re.Pattern[str]] = {
    "input": re.compile(r"(?<![a-z])(noisy|real|hazy|blur(?=\d*$)|lr\d?|input)(?![a-z])|(?<=\d)l$"),
    "target": re.compile(r"(?<![a-z])(gt|mean|clean|sharp(?=\d*$)|hr|target)(?![a-z])|(?<=\d)h$"),
}
_FILE_SCALE_SUFFIX = re.compile(r"_?x([2348])(?=$|_s\d+$)")
_DIRECTORY_SCALE_SUFFIX = re.compile(r"(?:^|_|bic)x([2348])(?:_sub)?$")
_WORD_BOUNDARY = re.compile(r"[^a-z0-9]+|(?<=gopro)(?=t)|(?<=hide)(?=t)")
"""Also separates the words of GoproTrain and HideTest."""
_SPLIT_BY_WORD: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "testset": "test",
    "testsets": "test",
    **{name: dataset.split for name, dataset in KNOWN_DATASETS.items() if dataset.split},
}
_TEST_DIRECTORY = re.compile(r"test(ing|[_ -]?sets?|_[clr])?|(gopro|hide)[_-]?test|sots")
_ROLE_WORDS: dict[Role, re.Pattern[str]] = {
    "input": re.compile(
        r"\b(inputs?|noisy|blur(r?y|red)?|hazy|rainy|lq|lr|degraded|distorted|compressed"
        r"|corrupt(ed)?|low ?(res(olution)?|quality|light))\b|^low$"
    ),
    "target": re.compile(
        r"\b(targets?|gt|hq|hr|clean|sharp|clear|ref(erences?)?|(ground ?)?truth|uncompressed"
        r"|high ?(res(olution)?|quality))\b|^high$"
    ),
}
_NEGATED_DEGRADATION = re.compile(
    r"\b(no|without) (noise|blur|haze|rain)\b|(noise|blur|haze|rain) ?free\b"
)
_AMBIGUOUS_WORDS: dict[Role, re.Pattern[str]] = {
    "input": re.compile(r"\b(sources?|src|raw)\b|^a$"),
    "target": re.compile(r"\b(sources?|src|orig(inals?)?)\b"),
}
"""Names that suggest a role, but that some datasets use for the opposite one."""


def normalize_name(name: str) -> str:
    """Returns `name` in lower case and NFC, since macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name).lower()


@dataclasses.dataclass(frozen=True)
class DirectoryInfo:
    """The properties that a directory's path, relative to the dataset's root, implies."""

    role: Role | None
    split: Split | None
    scale: int | None
    subsets: frozenset[str]
    """The names of the known datasets in the path."""
    pair_key: str
    """The path without its role and scale. An input and its target have the same key."""


def _match_directory_role(name: str) -> Role | None:
    patterns = _DIRECTORY_ROLE_PATTERNS.items()
    return next((role for role, pattern in patterns if re.fullmatch(pattern, name)), None)


def _parse_scale(name: str, bare_scales: bool) -> int | None:
    if match := _DIRECTORY_SCALE_SUFFIX.search(name):
        return int(match[1])
    return int(name) if bare_scales and name in ("2", "3", "4") else None


def _get_role_prefix(name: str) -> str:
    """Returns div2k_train for div2k_train_hr and div2k_train_lr_bicubic, and "" for input."""
    has_prefix = re.search(r"_(hr|lr_b)", name)
    return re.sub(r"(^|_)(hr|lr_bicubic).*", "", name) if has_prefix else ""


@functools.cache
def parse_directory_path(path: str, bare_scales: bool = False) -> DirectoryInfo:
    """Returns the properties of a directory. The innermost name that has a role determines it.

    Args:
        path: Relative to the dataset's root, with "/" as the separator.
        bare_scales: Whether a directory named 2, 3 or 4 is a scale factor, as in RealSR.
    """
    names = [normalize_name(name).removesuffix(".lmdb") for name in path.split("/") if name]
    roles = [_match_directory_role(name) for name in names]
    role_index = max((index for index, role in enumerate(roles) if role), default=None)
    split: Split | None = None
    scale, subsets, key_parts = None, set[str](), []
    for index, name in enumerate(names):
        words = _WORD_BOUNDARY.split(name)
        is_below_role = role_index is not None and index > role_index
        # Below input/, a name such as "train station" is not a split.
        if len(words) == 1 or not is_below_role:
            split = next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), split)
        subsets.update(word for word in words if get_known_dataset(word).match == "word")
        directory_scale = _parse_scale(name, bare_scales)
        scale = directory_scale or scale
        if index == role_index:
            key_parts.append(_get_role_prefix(name))
        elif not (directory_scale and is_below_role):
            key_parts.append(name)
    if split == "test":
        subsets = {KNOWN_DATASETS[name].test_subset or name for name in subsets}
    if any(KNOWN_DATASETS[name].is_test_set for name in subsets):
        split = split or "test"
    role = None if role_index is None else roles[role_index]
    return DirectoryInfo(role, split, scale, frozenset(subsets), "/".join(filter(None, key_parts)))


def infer_file_role(stem: str) -> Role | None:
    """Returns the role that the tokens of the lower-case `stem` determine, or None."""
    roles = [role for role, pattern in _FILE_ROLE_TOKENS.items() if pattern.search(stem)]
    return roles[0] if len(roles) == 1 else None


def strip_role_tokens(stem: str) -> str:
    """Removes the role tokens and the scale suffix from the lower-case `stem`.

    The result is equal for 0001_noisy_srgb_010 and 0001_gt_srgb_010, and for 0001x4 and 0001.
    """
    for pattern in (*_FILE_ROLE_TOKENS.values(), _FILE_SCALE_SUFFIX):
        stem = pattern.sub("", stem)
    return stem.strip("_- ")


def _split_words(name: str) -> str:
    """Converts gtPath, gt_path and GT-Path2 to "gt path"."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return " ".join(re.findall(r"[^\W\d_]+", separated))


def is_ambiguous_name(name: str, role: Role | None = None) -> bool:
    """Returns whether `name` suggests `role` (by default, either role) without determining it."""
    patterns = [_AMBIGUOUS_WORDS[role]] if role else _AMBIGUOUS_WORDS.values()
    return any(pattern.search(_split_words(name)) for pattern in patterns)


@functools.cache
def infer_role(name: str) -> Role | None:
    """Returns the role that a list's column name or one directory name determines, or None."""
    words = _split_words(name)
    if _NEGATED_DEGRADATION.search(words):
        return "target"
    roles = [role for role, pattern in _ROLE_WORDS.items() if pattern.search(words)]
    if len(roles) == 1:
        return roles[0]
    return None if is_ambiguous_name(name) else parse_directory_path(name).role


def _look_up_directory(name: str) -> KnownDataset:
    return get_known_dataset(re.sub(r"[_ -]|\.lmdb$", "", name.lower()))


def is_benchmark_name(name: str) -> bool:
    """Returns whether the directory `name` is a known test set, such as CBSD68 or Set_5."""
    return _look_up_directory(name).is_test_set


def has_test_directory(names: Sequence[str]) -> bool:
    """Returns whether the path components `names` include a test split or a benchmark."""
    names = [name.lower().removesuffix(".lmdb") for name in names]
    train_indices = [index for index, name in enumerate(names) if name in ("train", "training")]
    names_below_train = names[max(train_indices, default=-1) + 1 :]
    return any(map(_TEST_DIRECTORY.fullmatch, names_below_train)) or any(
        dataset.is_test_set and not (dataset.has_training_set and train_indices)
        for dataset in map(_look_up_directory, names)
    )
