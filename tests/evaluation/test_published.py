"""The papers' tables."""

from jaxrestore.evaluation import published
from jaxrestore.evaluation.protocols import PROTOCOLS


def test_list_methods_returns_every_published_row():
    expected = {"gaussian": 9, "sidd": 19, "realsr": 4, "hide": 14, "sots": 11, "uieb": 8}
    assert {name: len(published.list_methods(name)) for name in expected} == expected


def test_get_authors_scores_returns_published_values():
    assert published.get_authors_scores("gaussian", "urban100 sigma 50") == {"psnr": 30.01}
    assert published.get_authors_scores("sots", "outdoor") == {"psnr": 36.34, "ssim": 0.988}
    assert published.get_authors_scores("no-reference", "c60") == {"uiqm": 2.868, "uciqe": 0.586}
    assert published.get_authors_scores("uieb", "")["ssim"] == 0.921


def test_get_image_count_knows_every_published_test_set():
    methods = [method for name in PROTOCOLS for method in published.list_methods(name)]
    test_sets = {(column.benchmark, column.test_set) for row in methods for column in row.scores}
    assert {published.get_image_count(*test_set) is None for test_set in test_sets} == {False}
