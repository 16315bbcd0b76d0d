"""Matches inputs to targets. A file that cannot be matched is an error."""

import collections
import enum
import re

from jaxrestore.data.discovery import ImageRecord
from jaxrestore.data.naming import strip_role_tokens
from jaxrestore.data.sources import ImagePair
from jaxrestore.errors import InputError, require

type _MatchKey = tuple[str, str]
"""A directory's pair key and a stem."""

_MAX_DPDD_INDEX_DISTANCE = 2
"""A DPDD input and its target are consecutive exposures, whose numbers differ by one or two."""


class MatchRule(enum.StrEnum):
    """A way to find an input's target. The value completes "matched by" in log messages."""

    SAME_NAME = "the same name"
    WITHOUT_ROLE_TOKENS = "the same name without role tokens such as NOISY and GT"
    PREFIX = "the name up to its first underscore"
    ANY_DIRECTORY = "the same name in any directory"
    SORTED_ORDER = "position in sorted order"


_RULES_ALLOWING_UNUSED_TARGETS = MatchRule.PREFIX, MatchRule.ANY_DIRECTORY


def _get_match_key(rule: MatchRule, record: ImageRecord, is_input: bool) -> _MatchKey:
    if rule is MatchRule.ANY_DIRECTORY:
        return "", record.stem
    if rule is MatchRule.WITHOUT_ROLE_TOKENS:
        return record.directory.pair_key, strip_role_tokens(record.stem)
    if rule is MatchRule.PREFIX and is_input:
        return record.directory.pair_key, record.stem.partition("_")[0]
    return record.directory.pair_key, record.stem


def _format_unmatched(records: list[ImageRecord], missing_role: str) -> str:
    others = f" (nor do {len(records) - 1} more)" if len(records) > 1 else ""
    return (
        f"{records[0].image.name} has no {missing_role}{others}; add the {missing_role}, remove"
        " the file, or list the pairs in a text file"
    )


def _match_by_key(
    rule: MatchRule, inputs: list[ImageRecord], targets: list[ImageRecord]
) -> tuple[list[ImagePair], str | None]:
    """Returns the pairs that `rule` finds, and an error message if they are incomplete."""
    error = None
    target_by_key: dict[_MatchKey, ImageRecord] = {}
    for record in targets:
        first = target_by_key.setdefault(_get_match_key(rule, record, is_input=False), record)
        if first is not record:
            error = (
                f"{first.image.name} and {record.image.name} could be the same target; remove one"
            )
    pairs, unmatched_inputs = [], []
    input_by_key: dict[_MatchKey, ImageRecord] = {}
    for record in inputs:
        key = _get_match_key(rule, record, is_input=True)
        if key not in target_by_key:
            unmatched_inputs.append(record)
            continue
        pairs.append(ImagePair(record.path, (record.image,), target_by_key[key].image))
        first = input_by_key.setdefault(key, record)
        if first is not record and rule is not MatchRule.PREFIX:
            error = f"{first.image.name} and {record.image.name} have the same target; remove one"
    if unmatched_inputs:
        error = error or _format_unmatched(unmatched_inputs, "target")
    unused_targets = [record for key, record in target_by_key.items() if key not in input_by_key]
    if unused_targets and rule not in _RULES_ALLOWING_UNUSED_TARGETS:
        error = error or _format_unmatched(unused_targets, "input")
    return pairs, error


def _group_by_pair_key(records: list[ImageRecord]) -> dict[str, list[ImageRecord]]:
    groups = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record.stem):
        groups[record.directory.pair_key].append(record)
    return groups


def _parse_exposure_index(record: ImageRecord) -> int:
    numbers = re.findall(r"\d+", record.stem)
    return int(numbers[-1]) if numbers else 0


def _match_in_sorted_order(
    views: list[list[ImageRecord]], targets: list[ImageRecord]
) -> list[ImagePair]:
    pairs, groups = [], [_group_by_pair_key(records) for records in (*views, targets)]
    for pair_key in sorted(set().union(*groups)):
        columns = [group[pair_key] for group in groups]
        counts = [len(column) for column in columns]
        require(
            len(set(counts)) == 1,
            f"{pair_key or 'the dataset'} has {counts[:-1]} inputs but {counts[-1]} targets; they"
            " are paired in sorted order, so add the missing files",
        )
        for *inputs, target in zip(*columns, strict=True):
            target_index = _parse_exposure_index(target)
            distance = max(abs(_parse_exposure_index(view) - target_index) for view in inputs)
            require(
                distance <= _MAX_DPDD_INDEX_DISTANCE,
                f"{inputs[0].image.name} would pair with {target.image.name}, but their numbers"
                f" differ by {distance}, expected at most {_MAX_DPDD_INDEX_DISTANCE} in DPDD; add"
                " the missing files",
            )
            images = tuple(view.image for view in inputs)
            pairs.append(ImagePair(inputs[0].path, images, target.image))
    return pairs


def match_pairs(
    views: list[list[ImageRecord]], targets: list[ImageRecord], rules: tuple[MatchRule, ...]
) -> tuple[list[ImagePair], MatchRule]:
    """Returns the pairs of the first of `rules` that matches every file, and that rule.

    Args:
        views: One list of inputs, or for a dual-pixel model the left and the right views.
        targets: The clean images.
        rules: The rules to try, in order.

    Raises:
        InputError: If every rule fails. The message is that of the rule with the most pairs.
    """
    if MatchRule.SORTED_ORDER in rules:
        return _match_in_sorted_order(views, targets), MatchRule.SORTED_ORDER
    require(len(views) == 1, "a dual-pixel model needs --data.layout dpdd")
    failures = []
    for rule in rules:
        pairs, error = _match_by_key(rule, views[0], targets)
        if error is None:
            return pairs, rule
        failures.append((len(pairs), error))
    _, error = max(failures, key=lambda failure: failure[0])
    raise InputError(error)
