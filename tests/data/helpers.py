"""Small datasets and assertions that the data tests share."""

from pathlib import Path

import numpy as np

from jaxrestore.architectures import EAMambaSRConfig
from jaxrestore.config import Config, Data, Degradation, Stage, Validation
from tests.helpers import make_random_image, save_image
from tests.synthetic_datasets import UINT8_TO_UINT16


def assert_pairs_match(pairs, count, scale=1):
    """Checks that `pairs` are `count` correct pairs of a dataset from `synthetic_datasets`."""
    assert len(pairs) == count
    for pair in pairs:
        *inputs, target = images = [image.read() for image in pair.images]
        shapes = [image.shape for image in images]
        assert [shape[:2] for shape in shapes] == [image.read_header()[:2] for image in pair.images]
        pair.check_sizes(shapes, scale)
        for image in inputs:
            one_level = UINT8_TO_UINT16 if image.dtype == np.uint16 else 1
            assert np.unique(image).tolist() == [target.max() + one_level]
            assert target.min() == target.max()


def write_random_pairs(directory, count=3, size=(20, 26), scale=1, crop=8, **data_options):
    """Writes pairs whose target repeats its input's pixels, and returns a config for them."""
    for index in range(count):
        image = make_random_image(*size, seed=index)
        save_image(directory / f"data/input/{index}.png", image)
        save_image(directory / f"data/target/{index}.png", image.repeat(scale, 0).repeat(scale, 1))
    data = Data(directory / "data", cache=directory / "cache", **data_options)
    config = Config(data=data, stages=(Stage(1, crop, 4),))
    return config.changed({"model": EAMambaSRConfig(scale)}) if scale > 1 else config


def save_images(*paths):
    for seed, path in enumerate(paths):
        save_image(path, make_random_image(8, 8, seed))


def make_denoising_config(validation=Validation(), **data_options):
    data = Data(**data_options, degradation=Degradation(noise=(1, 2)), use_cache=False)
    return Config(data=data, validation=validation)


def get_stems(pairs):
    return sorted(Path(pair.name).stem for pair in pairs)


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_relative_names(root, pairs):
    return [[image.name.removeprefix(f"{root}/") for image in pair.images] for pair in pairs]
