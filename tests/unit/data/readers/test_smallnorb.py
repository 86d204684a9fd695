"""Tests of the smallNORB reader."""

import gzip
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainyard.data.readers.smallnorb import read_smallnorb
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

TRAIN_PREFIX = "smallnorb-5x46789x9x18x6x2x96x96-training"
TEST_PREFIX = "smallnorb-5x01235x9x18x6x2x96x96-testing"


def encode_matrix(values):
    dimensions = [*values.shape, 1, 1][: max(3, values.ndim)]
    magic = 0x1E3D4C55 if values.dtype == np.uint8 else 0x1E3D4C54
    return struct.pack(f"<{2 + len(dimensions)}i", magic, values.ndim, *dimensions) + values.tobytes()


def write_smallnorb(directory, image_size=96):
    """Write 10 stereo pairs per split. Each view is filled with the value `10 * label + camera_index`."""
    labels = np.arange(10, dtype="<i4") % 5
    gray_levels = (10 * labels[:, None] + np.arange(2)).astype(np.uint8)
    images = np.broadcast_to(gray_levels[:, :, None, None], (10, 2, image_size, image_size))
    for suffix, values in {"dat": images, "cat": labels}.items():
        (directory / f"{TRAIN_PREFIX}-{suffix}.mat.gz").write_bytes(gzip.compress(encode_matrix(values)))
        (directory / f"{TEST_PREFIX}-{suffix}.mat").write_bytes(encode_matrix(values))
    return directory


def test_each_stereo_view_becomes_a_half_resolution_example(run_prepare, tmp_path):
    dataset = run_prepare("smallnorb", write_smallnorb(tmp_path))
    images, labels = dataset.load_splits("test")
    assert dataset.metadata.splits == {"train": 15, "validation": 5, "test": 20}
    assert (dataset.metadata.classes[2], images.shape) == ("airplane", (20, 1, 48, 48))
    assert (images[:, 0, 7, 7] == 10 * labels + np.arange(20) % 2).all()


@pytest.mark.parametrize(
    ("suffix", "corrupt_content", "message"),
    [
        ("dat", lambda content: content[:-1], "its header implies"),
        ("dat", lambda content: b"MATLAB 5.0", "invalid header"),
        ("cat", lambda content: content[:-4] + struct.pack("<i", 5), "image 9 has label 5"),
        ("cat", lambda content: encode_matrix(np.zeros(3, "<i4")), "has 3 labels"),
    ],
    ids=["truncated", "wrong-format", "label-out-of-range", "label-count-mismatch"],
)
def test_corrupt_file_error_names_the_file(run_prepare, tmp_path, suffix, corrupt_content, message):
    path = write_smallnorb(tmp_path) / f"{TEST_PREFIX}-{suffix}.mat"
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(InputError, match=f"testing-{suffix}.*{message}"):
        run_prepare("smallnorb", tmp_path)


def test_missing_file_error_names_the_file(run_prepare, tmp_path):
    (write_smallnorb(tmp_path) / f"{TEST_PREFIX}-cat.mat").unlink()
    with pytest.raises(InputError, match=r"no file named .*testing-cat\.mat"):
        run_prepare("smallnorb", tmp_path)


@given(st.sampled_from(["dat", "cat"]), st.integers(0, 5), st.integers(-(2**31), 2**31 - 1))
def test_arbitrary_header_value_parses_or_raises_input_error(suffix, field_index, value):
    with tempfile.TemporaryDirectory() as directory, suppress(InputError):
        with (write_smallnorb(Path(directory), image_size=4) / f"{TEST_PREFIX}-{suffix}.mat").open("r+b") as file:
            file.seek(4 * field_index)
            file.write(struct.pack("<i", value))
        examples = read_smallnorb(PrepareSettings(dataset="smallnorb", source=directory)).test
        assert examples.read_images(np.arange(len(examples))).shape == (20, 1, 48, 48)
