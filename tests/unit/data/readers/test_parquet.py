"""Tests of the Parquet reader."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.image_sources import encode_image, generate_pixels, read_assignments, write_files
from trainyard.data import archive
from trainyard.errors import InputError


def make_hub_parquet(seed, image_column="image", **columns):
    """Return a file in the format of the `datasets` library, with a `ClassLabel` for each integer column."""
    row_count = len(next(iter(columns.values())))
    images = [{"bytes": encode_image(generate_pixels((seed, row))), "path": None} for row in range(row_count)]
    integer_columns = [name for name, values in columns.items() if isinstance(values[0], int)]
    features = {image_column: {"_type": "Image"}} | {
        name: {"names": ["wasp", "ant", "bee"], "_type": "ClassLabel"} for name in integer_columns
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({image_column: images, **columns}, metadata=metadata)
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def make_decompression_bomb():
    pq.write_table(pa.table({"image": [bytes(2**16)] * 64, "label": [0, 1] * 32}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("reader", ["parquet", "folder"])
def test_hub_repository_provides_classes_and_splits(run_prepare, tmp_path, reader):
    files = {
        "README.md": "Insects",
        "data/train-00000-of-00002-3fa8.parquet": make_hub_parquet(0, labels=[0, 2, 1]),
        "data/train-00001-of-00002-9bc1.parquet": make_hub_parquet(1, labels=[1]),
        "data/validation-00000-of-00001.parquet": make_hub_parquet(2, labels=[2]),
        "data/test-00000-of-00001.parquet": make_hub_parquet(3, labels=[-1, -1]),
    }
    dataset = run_prepare(reader, write_files(tmp_path / "insects", files), validation=0)
    assert (dataset.metadata.classes, dataset.metadata.left_out.unlabelled) == (["wasp", "ant", "bee"], 2)
    labels = [label for _, (_, label) in sorted(read_assignments(dataset).items())]
    assert labels == ["wasp", "bee", "ant", "ant", "bee"]
    assert dataset.load_splits("test")[0].transpose(0, 2, 3, 1).tolist() == [generate_pixels((2, 0)).tolist()]


def test_single_file_with_custom_columns_and_split_column(run_prepare, tmp_path):
    content = make_hub_parquet(0, "photo", species=["bee", "ant", "bee"], split=["train", "train", "test"])
    path = write_files(tmp_path, {"a.parquet": content}) / "a.parquet"
    assert read_assignments(run_prepare("parquet", path, validation=0)) == {
        "a.parquet#0": ("train", "bee"),
        "a.parquet#1": ("train", "ant"),
        "a.parquet#2": ("test", "bee"),
    }


def test_two_label_columns_require_label_key(run_prepare, tmp_path):
    content = make_hub_parquet(0, "img", fine_label=[0, 1, 2], coarse_label=[0, 0, 1])
    source = write_files(tmp_path / "source", {"a.parquet": content})
    with pytest.raises(InputError, match="set label_key"):
        run_prepare("parquet", source)
    assert read_assignments(run_prepare("parquet", source, label_key="fine_label"))["a.parquet#2"][1] == "bee"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": make_hub_parquet(0, label=[0, 1])[:-9]}, "a.parquet is corrupt or not Parquet"),
        ({"a.parquet": make_hub_parquet(0, label=[[0, 1], [1]])}, "one number or name"),
        (
            {f"{name}/train.parquet": make_hub_parquet(0, label=[0, 1]) for name in ("full", "cropped")},
            "several datasets",
        ),
        ({"a.parquet": make_decompression_bomb()}, "unpacks to more than"),
    ],
    ids=["truncated", "multi-label", "two-configurations", "decompression-bomb"],
)
def test_invalid_parquet_source_is_rejected(run_prepare, tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(archive, "_MIN_UNPACKED_LIMIT_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        run_prepare("parquet", write_files(tmp_path / "source", files))
