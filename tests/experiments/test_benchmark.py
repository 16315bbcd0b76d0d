import pkgutil
from inspect import signature

import pytest

from experiments.benchmark import PART_TARGETS


@pytest.mark.parametrize("target", PART_TARGETS.values(), ids=PART_TARGETS)
def test_part_targets_name_functions_of_the_smoke_flag(target):
    assert list(signature(pkgutil.resolve_name(target)).parameters) == ["smoke"]
