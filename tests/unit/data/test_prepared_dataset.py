"""Tests of `PreparedDataset`."""

import numpy as np

from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.data import prepared_dataset
from trainyard.data.prepared_dataset import SPLITS, PreparedDataset
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1/prepare"


def test_format_1_derives_index_and_preprocessing_and_keeps_data_digest():
    dataset = PreparedDataset(parse_storage_path(FORMAT_1_DIRECTORY))
    metadata = dataset.metadata
    assert metadata.data_info.digest == compute_json_digest([metadata.classes, metadata.files])
    assert (metadata.name, metadata.preprocessing.height, metadata.preprocessing.fit) == ("folder", 8, "crop")
    assert len(np.unique(dataset.read_digests(*SPLITS))) == 90
    assert dataset.exclude_images(dataset.read_digests("test")[1:], "test").read_image_names("test") == ["test/0"]
    assert np.array_equal(dataset.read_labels("train", "test"), dataset.load_splits("train", "test")[1])


def test_exclude_images_filters_pixels_names_and_labels(run_prepare, monkeypatch):
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 70 * 3072)  # 70 images per file
    dataset = run_prepare("sample", [])
    excluded_rows = [0, 3, *range(60, 150), 499]
    filtered = dataset.exclude_images(dataset.read_digests("test")[excluded_rows], "test", "validation")

    assert filtered.metadata.splits == dataset.metadata.splits | {"test": 500 - len(excluded_rows)}
    assert filtered.metadata.data_info == dataset.metadata.data_info
    for unfiltered, actual in zip(dataset.load_splits("test"), filtered.load_splits("test", limit=100), strict=True):
        assert np.array_equal(np.delete(unfiltered, excluded_rows, 0)[:100], actual)
    assert filtered.read_image_names("test") == np.delete(dataset.read_image_names("test"), excluded_rows).tolist()
    assert np.array_equal(filtered.read_labels("train", "test"), filtered.load_splits("train", "test")[1])
