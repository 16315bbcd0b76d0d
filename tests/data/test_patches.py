"""Cropping and augmenting patches."""

import numpy as np
import pytest

from jaxrestore.config import Data, Degradation
from jaxrestore.data.patches import PatchSampler, _apply_dihedral_contiguous
from jaxrestore.data.sources import FileImage, ImagePair
from jaxrestore.data.splits import prepare_splits
from jaxrestore.imaging.conversion import to_float
from jaxrestore.imaging.transforms import apply_dihedral
from tests.data.helpers import write_random_pairs
from tests.helpers import make_random_image


def sample_patch(image, crop, seed, **data_options):
    sampler = PatchSampler(lambda _: image, Data(augment="none", **data_options), 1, crop)
    return sampler(ImagePair("a.png", (), FileImage("a.png")), np.random.default_rng(seed))


@pytest.mark.parametrize(("scale", "crop"), [(1, 8), (3, 8), (2, 24), (1, 64)])
def test_patch_sampler_aligns_input_and_target_at_any_crop_size(tmp_path, scale, crop):
    splits = prepare_splits(write_random_pairs(tmp_path, 1, scale=scale, crop=crop))
    sampler = splits.make_patch_sampler(crop)
    for seed in range(16):
        image, target = sampler(splits.training[0], np.random.default_rng(seed))
        assert image.shape == (crop, crop, 3)
        np.testing.assert_array_equal(image.repeat(scale, 0).repeat(scale, 1), target)


@pytest.mark.parametrize(("augment", "variant_count"), [("dihedral", 8), ("flip", 2), ("none", 1)])
def test_patch_sampler_covers_every_offset_and_orientation(tmp_path, augment, variant_count):
    splits = prepare_splits(write_random_pairs(tmp_path, 1, size=(9, 10), augment=augment))
    sampler, rng = splits.make_patch_sampler(8), np.random.default_rng(0)
    sampled = {sampler(splits.training[0], rng).target.tobytes() for _ in range(600)}
    image = to_float(make_random_image(9, 10))
    assert sampled == {
        apply_dihedral(image[top : top + 8, left : left + 8], variant).tobytes()
        for top, left, variant in np.ndindex(2, 3, variant_count)
    }


@pytest.mark.parametrize(("zoom", "expected_step"), [(3, 3), (100, 15)])
def test_patch_sampler_zooms_out_up_to_image_size(zoom, expected_step):
    ramp = np.broadcast_to(np.arange(120, dtype=np.float32)[:, None] / 255, (40, 120, 3))
    _, target = sample_patch(ramp, 8, 0, zoom_out=(zoom, zoom))
    np.testing.assert_allclose(np.diff(target, axis=1) * 255, expected_step, atol=1e-3)


def test_patch_sampler_keeps_the_most_detailed_candidate():
    image = np.zeros((16, 200, 3), np.float32)
    image[::2, 100:] = 1

    def count_detailed(candidate_count):
        examples = (sample_patch(image, 8, i, crop_candidates=candidate_count) for i in range(100))
        return sum(example.target.any() for example in examples)

    assert count_detailed(1) == pytest.approx(52, abs=12)
    assert count_detailed(3) == pytest.approx(89, abs=8)


def test_patch_sampler_reads_margin_for_motion_blur():
    ramp = np.broadcast_to(np.linspace(0.4, 0.6, 200, dtype=np.float32)[:, None], (200, 200, 3))
    for seed in range(5):
        image, target = sample_patch(ramp, 16, seed, degradation=Degradation(shake=(20, 20)))
        # A centered blur leaves a ramp unchanged, except near a mirrored edge.
        np.testing.assert_allclose(image, target, atol=2e-4)
        assert image.shape == (16, 16, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_apply_dihedral_contiguous_equals_apply_dihedral(dtype):
    patch = np.arange(6 * 9 * 3).astype(dtype).reshape(6, 9, 3)[1:5, 2:7]
    patch.flags.writeable = False
    for variant in range(8):
        np.testing.assert_array_equal(
            _apply_dihedral_contiguous(patch, variant), apply_dihedral(patch, variant), strict=True
        )
