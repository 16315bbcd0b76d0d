"""Training data from a tensorflow-datasets builder."""

import numpy as np
import pytest

from jaxrestore.config import load_config
from jaxrestore.data.splits import prepare_splits
from jaxrestore.errors import InputError
from tests.data.helpers import assert_pairs_match
from tests.synthetic_datasets import write_image_pair


def test_prepare_splits_reads_array_record_builder(tmp_path):
    import tensorflow_datasets as tfds

    for index in range(3):
        write_image_pair(tmp_path, f"lr/{index}.png", f"hr/{index}.png", scale=2)

    class SyntheticBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"lr": tfds.features.Image(), "hr": tfds.features.Image()}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples([0, 1]),
                "validation": self._generate_examples([2]),
            }

        def _generate_examples(self, indices):
            for index in indices:
                yield index, {name: str(tmp_path / name / f"{index}.png") for name in ("lr", "hr")}

    builder = SyntheticBuilder(data_dir=tmp_path / "tfds", file_format="array_record")
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=download_config)
    config = load_config("sr_x2").changed({"data.root": builder.data_path})
    splits = prepare_splits(config)
    assert_pairs_match(splits.training, 2, scale=2)
    image, target = splits.get_validation_example(0)
    np.testing.assert_allclose(image, target[::2, ::2] + 1 / 255, atol=1e-6)
    with pytest.raises(InputError, match="has the image features"):
        prepare_splits(config.changed({"data.features": ("noisy", "hr")}))
