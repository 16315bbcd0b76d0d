"""Matches a method's precomputed outputs to a benchmark's pairs, by file name."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from jaxrestore.data.discovery import ImageRecord, find_images
from jaxrestore.data.naming import normalize_name
from jaxrestore.data.sources import ImagePair, ImageSource
from jaxrestore.errors import InputError, require

type _Words = tuple[str, ...]
type _PairIndex = dict[_Words, dict[str, ImagePair]]
"""Maps the words of a file stem to the pairs that have such a file, keyed by pair name."""

_WORD = re.compile(r"[^\W_]+")
_ATTACHED_SCALE = re.compile(r"(?<=[^\W_])(x\d)(?![^\W_])")


def _split_words(text: str) -> _Words:
    """A scale suffix is a separate word, so that babyx2 matches baby."""
    return tuple(_WORD.findall(_ATTACHED_SCALE.sub(r"_\1", normalize_name(text))))


def _iterate_slices(words: _Words) -> Iterator[_Words]:
    """Yields every contiguous slice, ordered by its start and then by decreasing length."""
    for start in range(len(words)):
        for stop in range(len(words), start, -1):
            yield words[start:stop]


def _get_directory_words(path: str) -> set[str]:
    return set(_split_words(str(PurePath(path).parent)))


def _find_candidates(output: ImageRecord, index: _PairIndex) -> list[ImagePair]:
    """Returns the pairs that the output's name contains. Similar directory names break ties."""
    slices = _iterate_slices(_split_words(output.stem))
    pairs = next((index[words] for words in slices if words in index), {})
    output_words = _get_directory_words(output.path)
    overlaps = {name: len(output_words & _get_directory_words(name)) for name in pairs}
    max_overlap = max(overlaps.values(), default=0)
    return [pair for name, pair in pairs.items() if overlaps[name] == max_overlap]


def match_outputs(pairs: list[ImagePair], directory: Path) -> dict[str, ImageSource]:
    """Returns the image under `directory` for each of `pairs`, keyed by the pair's name.

    An output's name must contain the name of its input or target, as baby_SwinIR contains baby.

    Raises:
        InputError: If a pair has no output or several, or an output matches several pairs.
    """
    index: _PairIndex = collections.defaultdict(dict)
    for pair in pairs:
        for name in (pair.name, *(image.name for image in pair.images)):
            index[_split_words(PurePath(name).stem)][pair.name] = pair
    outputs: dict[str, ImageSource] = {}
    for record in find_images(directory):
        candidates = _find_candidates(record, index)
        if len(candidates) > 1:
            raise InputError(
                f"{record.image.name} could be the output for {candidates[0].name} or"
                f" {candidates[1].name}; give it the file and directory name of its input"
            )
        for pair in candidates:
            first = outputs.setdefault(pair.name, record.image)
            require(
                first is record.image,
                f"{first.name} and {record.image.name} could both be the output for {pair.name};"
                " use a separate directory for each method",
            )
    if missing := [pair.name for pair in pairs if pair.name not in outputs]:
        raise InputError(
            f"{directory} has no output for {len(missing)} of the {len(pairs)} images, such as"
            f" {missing[0]}; an output's name must contain the name of its input or target"
        )
    return outputs
