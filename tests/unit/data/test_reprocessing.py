"""Tests of preprocessing a prepared test split again from its source."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests.fixtures.image_sources import encode_image, generate_pixels, make_image_names, write_files
from tests.unit.data.readers.test_parquet import make_hub_parquet
from tests.unit.data.readers.test_smallnorb import write_smallnorb
from tests.unit.data.readers.test_tfrecord import encode_records
from trainyard.data.file_tree import FileTree
from trainyard.data.images.preprocess import load_picture
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.reprocessing import prepare_test_split
from trainyard.errors import InputError
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.storage import parse_storage_path

PREPROCESSING = Preprocessing(channels=1, height=5, width=7, fit="pad", background=0, integer_range=(0, 4095))
IMAGE_NAMES = make_image_names("train/ant train/bee test/ant test/bee")


@pytest.fixture
def reprocess(tmp_path):
    """Return a function that applies a `Preprocessing` to the output of `run_prepare`, and opens the result."""

    def reprocess(preprocessing=PREPROCESSING):
        output_directory = parse_storage_path(tmp_path / "reprocessed")
        prepare_test_split(parse_storage_path(tmp_path / "prepared"), preprocessing, output_directory)
        return PreparedDataset(output_directory)

    return reprocess


def test_pixels_equal_load_picture_and_only_test_images_are_read(run_prepare, reprocess, tmp_path, monkeypatch):
    pixels = generate_pixels(0)
    files = dict.fromkeys(IMAGE_NAMES) | {
        "test/ant/large.jpg": encode_image(Image.fromarray(pixels).resize((400, 300)), "JPEG"),
        "test/ant/transparent.png": encode_image(np.dstack([pixels, pixels[..., 0]])),
        "test/bee/12-bit.png": encode_image(pixels[..., 0].astype(np.uint16) * 9),
    }
    source = write_files(tmp_path / "source", files)
    monkeypatch.chdir(tmp_path)
    original = run_prepare("folder", "source", image_size=16)
    write_files(source, {"test/ant/added.png": None, "test/unknown/corrupt.png": b"no image"})
    monkeypatch.chdir(source)
    read_names = []
    open_file = FileTree.open_file
    monkeypatch.setattr(FileTree, "open_file", lambda tree, name: read_names.append(name) or open_file(tree, name))

    dataset = reprocess()
    names = original.read_image_names("test")
    assert (dataset.read_image_names("test"), sorted(read_names)) == (names, sorted(names))
    expected_images = [load_picture(source / name, PREPROCESSING.model_dump()) for name in names]
    assert np.array_equal(dataset.load_splits("test")[0], expected_images)
    assert np.array_equal(dataset.read_labels("test"), original.read_labels("test"))
    assert np.array_equal(dataset.read_digests("test")[:, 0], original.read_digests("test")[:, 0])
    assert (dataset.metadata.preprocessing, dataset.metadata.image_shape) == (PREPROCESSING, (1, 5, 7))
    assert dataset.metadata.splits == {"train": 0, "validation": 0, "test": 7}


@pytest.mark.parametrize(
    ("reader", "source_name"),
    [
        ("folder", "images.zip"),
        ("folder", "images/labels.csv"),
        ("folder", "parquet"),
        ("parquet", "parquet"),
        ("tfrecord", "a.tfrecord"),
        ("smallnorb", "."),
    ],
)
def test_each_reader_gives_the_images_of_a_full_prepare(run_prepare, reprocess, tmp_path, reader, source_name):
    root = write_files(tmp_path / "source", [f"images/{name}" for name in IMAGE_NAMES])
    shutil.make_archive(root / "images", "zip", root / "images")
    examples = [{"image": encode_image(generate_pixels(row)), "label": row % 2} for row in range(12)]
    files = {
        "images/labels.csv": "file,label\n" + "\n".join(f"{name},{name.split('/')[1]}" for name in IMAGE_NAMES),
        "parquet/train.parquet": make_hub_parquet(0, label=[0, 1, 2] * 4),
        "a.tfrecord": encode_records(*examples),
    }
    write_smallnorb(write_files(root, files), image_size=8)
    original = run_prepare(reader, root / source_name, image_size=3)
    expected = run_prepare(reader, root / source_name, "expected", image_size=(5, 7), channels=1, fit="pad")

    dataset = reprocess(expected.metadata.preprocessing)
    assert np.array_equal(dataset.load_splits("test")[0], expected.load_splits("test")[0])
    assert np.array_equal(dataset.read_digests("test")[:, 0], original.read_digests("test")[:, 0])
    assert np.array_equal(dataset.read_digests("test")[:, 1], expected.read_digests("test")[:, 1])


def test_dataset_that_is_stored_unchanged_is_its_own_source(run_prepare, reprocess):
    first_image = run_prepare("sample", None).load_splits("test")[0][0]
    expected_image = load_picture(encode_image(first_image.transpose(1, 2, 0)), PREPROCESSING.model_dump())
    assert np.array_equal(reprocess().load_splits("test")[0][0], expected_image)


@pytest.mark.parametrize(
    ("edit_source", "message"),
    [
        (shutil.rmtree, "source does not exist"),
        (lambda source: (source / "test/bee/1.png").unlink(), "no longer has the test image test/bee/1.png"),
        (lambda source: shutil.copy(source / IMAGE_NAMES[0], source / "test/bee/1.png"), "bee/1.png has changed"),
        (lambda source: (source / "test/bee/1.png").write_bytes(b"no image"), "bee/1.png is corrupt"),
    ],
    ids=["source-deleted", "image-deleted", "image-replaced", "image-corrupt"],
)
def test_error_names_the_missing_or_changed_image(run_prepare, reprocess, tmp_path, edit_source, message):
    source = write_files(tmp_path / "source", IMAGE_NAMES)
    run_prepare("folder", source)
    edit_source(source)
    with pytest.raises(InputError, match=message):
        reprocess()
