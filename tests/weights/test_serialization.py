"""Tests of reading the authors' checkpoints and .safetensors files."""

import os
import pickle
import zipfile

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import jaxrestore
from jaxrestore import convert
from jaxrestore.errors import InputError
from jaxrestore.io import image_reader
from jaxrestore.weights import pth
from jaxrestore.weights.locate import load_weights
from jaxrestore.weights.serialization import Weights
from tests.errors import compute_relative_error
from tests.reference_data import REFERENCE_DIRECTORY

CHECKPOINT_DIRECTORY = REFERENCE_DIRECTORY / "checkpoints"


def write_modified_checkpoint(
    path, change, source=CHECKPOINT_DIRECTORY / "eamamba.pth", compression=zipfile.ZIP_STORED
):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(
                name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name)
            )
    return path


@pytest.mark.parametrize("name", ["eamamba", "pixmamba"])
@pytest.mark.slow
def test_convert_is_lossless_and_reproduces_authors_output(tmp_path, name):
    source, target = CHECKPOINT_DIRECTORY / f"{name}.pth", tmp_path / "model.safetensors"
    convert.main([str(source), str(target)])
    image = image_reader.read_image(CHECKPOINT_DIRECTORY / f"{name}_input.png").pixels / np.float32(
        255
    )
    for model in (source, target, tmp_path):
        assert (
            compute_relative_error(
                jaxrestore.load(model)(image, clip=False),
                np.load(CHECKPOINT_DIRECTORY / f"{name}_output.npy"),
            )
            <= 5e-5
        )
    with pth.open_checkpoint(source) as archive:
        expected = archive.tensors(
            archive.contents.get("state_dict") or archive.contents["model"]["sd_e"]
        )
    actual = safetensors.numpy.load_file(target)
    assert len(actual) == len(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(actual[key.removeprefix("generator.")], value, strict=True)
    with pytest.raises(InputError, match="--overwrite"):
        convert.main([str(source), str(target)])


def test_load_weights_counts_blocks_when_num_blocks_is_not_stored(tmp_path):
    path = write_modified_checkpoint(
        tmp_path / "a.pth", lambda data: data.replace(b"num_blocks", b"unused_key")
    )
    with pth.open_checkpoint(path) as archive:
        assert "num_blocks" not in archive.contents["model"]["args"]
    actual, expected = load_weights(path), load_weights(CHECKPOINT_DIRECTORY / "eamamba.pth")
    assert actual.config == expected.config
    np.testing.assert_equal(actual.state_dict(), expected.state_dict())


def test_save_rejects_suffix_of_another_format(tmp_path):
    with pytest.raises(InputError, match=r"a\.pth': it should end in \.safetensors"):
        load_weights(CHECKPOINT_DIRECTORY / "eamamba.pth").save(tmp_path / "a.pth")
    assert not list(tmp_path.iterdir())


def test_from_tensors_names_missing_unexpected_and_misshapen_keys():
    weights = load_weights(CHECKPOINT_DIRECTORY / "eamamba.pth")
    state, key = weights.state_dict(), "refinement.1.mamba.Ds"
    for tensors, message in (
        ({k: v for k, v in state.items() if k != key}, f"lack {key}"),
        (state | {"extra.weight": state[key]}, "unexpected keys: extra.weight"),
        (state | {key: state[key][1:]}, f"{key} has shape"),
    ):
        with pytest.raises(InputError, match=message):
            Weights.from_tensors(weights.config, tensors)


def test_load_weights_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in (2, 5):
        path = write_modified_checkpoint(
            tmp_path / "a.pth", lambda _, p=protocol: pickle.dumps({"model": Payload()}, p)
        )
        with pytest.raises(InputError, match="neither EAMamba"):
            load_weights(path)
    call = b"dims=exit(),#"
    path = write_modified_checkpoint(
        tmp_path / "b.pth",
        lambda data: data.replace(b"dims=24,\n    ", call[:-1] + b"\n"),
        CHECKPOINT_DIRECTORY / "pixmamba.pth",
    )
    with pytest.raises(InputError, match="malformed node"):
        load_weights(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("shape", "strides", "message"),
    [
        ((10**6, 10**6), (0, 0), "far more bytes"),
        ((10**6,), (1,), "outside its storage"),
        ((2,), (-1,), "impossible"),
    ],
)
def test_archive_validates_sizes_before_allocating(shape, strides, message):
    with (
        pytest.raises(InputError, match=message),
        pth.open_checkpoint(CHECKPOINT_DIRECTORY / "eamamba.pth") as archive,
    ):
        real = archive.contents["model"]["sd"]["output.weight"]
        archive.tensors({"x": pth.Tensor(real.storage, 0, shape, strides)})


def test_load_weights_rejects_zip_bomb(tmp_path):
    with pytest.raises(InputError, match="far more bytes"):
        load_weights(
            write_modified_checkpoint(
                tmp_path / "a.pth", lambda _: bytes(1 << 25), compression=zipfile.ZIP_DEFLATED
            )
        )


@pytest.mark.parametrize("name", ["eamamba", "pixmamba"])
def test_load_weights_loads_or_rejects_fuzzed_checkpoints(tmp_path, name):
    rng, source, rejected_count = np.random.default_rng(0), CHECKPOINT_DIRECTORY / f"{name}.pth", 0

    def mutate(data):
        data = bytearray(data)
        for offset in rng.integers(len(data), size=rng.integers(1, 6)):
            data[offset : offset + rng.integers(3)] = rng.bytes(rng.integers(3))
        return bytes(data)

    for attempt in range(60):
        path = tmp_path / "fuzzed.pth"
        if attempt % 4:
            write_modified_checkpoint(path, mutate, source)
        else:
            path.write_bytes(mutate(source.read_bytes())[: None if attempt % 8 else -100])
        try:
            assert load_weights(path).config.kind == name
        except InputError as error:
            rejected_count += str(path) in str(error)
    assert rejected_count > 40


def test_load_weights_rejects_newer_foreign_and_corrupt_files(tmp_path):
    path = tmp_path / "model.safetensors"
    for metadata, message in (
        ({"format_version": "2"}, "upgrade jaxrestore"),
        (None, "not written by jaxrestore"),
    ):
        safetensors.numpy.save_file({"x": np.zeros(1)}, path, metadata)
        with pytest.raises(InputError, match=message):
            load_weights(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="corrupt or incomplete"):
        load_weights(path)


def test_load_weights_downloads_repository_but_not_mistyped_path(tmp_path, monkeypatch):
    load_weights(CHECKPOINT_DIRECTORY / "eamamba.pth").save(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="Hugging Face repository owner/name"):
        load_weights("owner/name")  # The tests run offline.
    downloads = []
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda *a, revision: downloads.append((*a, revision)) or tmp_path / a[1],
    )
    assert load_weights("owner/name@v1").config.width == 4
    monkeypatch.chdir(tmp_path.parent)
    for typo in (f"{tmp_path.name}/typo", "runs/model.safetensors", "typo"):
        with pytest.raises(InputError, match="there is no model"):
            load_weights(typo)
    assert downloads == [("owner/name", "model.safetensors", "v1")]
