"""Tests of TFRecord parsing and of the TFRecord reader."""

import gzip
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.fixtures.image_sources import encode_image
from trainyard.data import archive
from trainyard.data.prepared_dataset import SPLITS
from trainyard.data.readers.tf_example import compute_masked_crc32c, iter_record_offsets, read_record
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path

PIXELS = np.arange(30, dtype=np.uint8).reshape(5, 6) * 8
PIXELS[-1, -1] = 255
FLOAT_PIXELS = (PIXELS / 255).astype("<f4")
SIZE_FEATURES = {"height": 5, "width": 6}


def encode_varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(field_number, content):
    """Encode a length-delimited protobuf field."""
    return bytes([field_number << 3 | 2]) + encode_varint(len(content)) + content


def encode_feature(value):
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], bytes):
        return encode_field(1, b"".join(encode_field(1, item) for item in values))
    if isinstance(values[0], float):
        return encode_field(2, encode_field(1, struct.pack(f"<{len(values)}f", *values)))
    return encode_field(3, encode_field(1, b"".join(map(encode_varint, values))))


def encode_example(features):
    """Encode a `tf.train.Example` directly in the wire format, independently of the reader's schema."""
    entries = (
        encode_field(1, key.encode()) + encode_field(2, encode_feature(value)) for key, value in features.items()
    )
    return encode_field(1, b"".join(encode_field(1, entry) for entry in entries))


def encode_float32_tensor(values):
    """Reproduce the output of `tf.io.serialize_tensor`."""
    shape = b"".join(encode_field(2, b"\x08" + encode_varint(size)) for size in values.shape)
    return b"\x08\x01" + encode_field(2, shape) + encode_field(4, values.tobytes())


def encode_records(*examples):
    writer = RecordWriter(buffer := io.BytesIO())
    for features in examples:
        writer.write(encode_example(features))
    return buffer.getvalue()


def make_raw_example(label, image_index=0, **overrides):
    """Return the features of a raw 2x4 RGB image. The red channel is `label`, except for one `image_index` pixel."""
    pixels = np.full((2, 4, 3), (label, 100, 200), np.uint8)
    pixels[0, 1, 0] = image_index
    return {"image_raw": pixels.tobytes(), "height": 2, "width": 4, "depth": 3, "label": label} | overrides


def parse_records(content):
    file = io.BytesIO(content)
    return [read_record(file, "test record") for _ in iter_record_offsets(file)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/records").mkdir(parents=True)
    return tmp_path / "source/records"


@given(st.lists(st.dictionaries(st.text(), st.binary() | st.integers(-(2**63), 2**63 - 1), max_size=4), max_size=3))
def test_examples_round_trip(examples):
    expected = [{key: [value] for key, value in example.items()} for example in examples]
    assert parse_records(encode_records(*examples)) == expected


@given(st.data())
def test_truncation_and_single_byte_corruption_are_detected(data):
    content = bytearray(encode_records(make_raw_example(1)))
    offset = data.draw(st.integers(0, len(content) - 1))
    with pytest.raises(InputError, match="is truncated"):
        parse_records(bytes(content[: max(offset, 1)]))
    content[offset] ^= data.draw(st.integers(1, 255))
    with pytest.raises(InputError, match="checksum"):
        parse_records(bytes(content))


def test_oversized_record_is_rejected_from_header():
    length = struct.pack("<Q", 2**40)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        parse_records(length + struct.pack("<I", compute_masked_crc32c(length)))


def test_raw_mnist_records_written_by_tensorflow(run_prepare, real_data_directory):
    path = real_data_directory / "data/tfrecord/raw-mnist.tfrecord"
    records = parse_records(path.read_bytes())
    images, labels = run_prepare("tfrecord", path).load_splits(*SPLITS)
    assert (records[0]["label"], images.shape) == ([5], (10, 1, 28, 28))
    assert sorted(zip(labels.tolist(), map(bytes, images), strict=True)) == sorted(
        (record["label"][0], record["image_raw"][0]) for record in records
    )


def test_jpeg_records_written_by_tensorflow(run_prepare, real_data_directory):
    path = real_data_directory / "data/tfrecord/jpeg-imagenet-layout.tfrecord"
    images, labels = run_prepare("tfrecord", path, image_size="278,179").load_splits(*SPLITS)
    first_jpeg = parse_records(path.read_bytes())[0]["image/encoded"][0]
    expected = np.asarray(Image.open(io.BytesIO(first_jpeg))).transpose(2, 0, 1)
    assert images.shape == (64, 3, 278, 179)
    assert any((image == expected).all() for image in images[labels == 0])


def test_file_names_determine_splits_for_plain_gzip_and_remote_shards(run_prepare, source, bucket):
    files = {
        "train-00000-of-00002": encode_records(*map(make_raw_example, [0, 1] * 5, range(10))),
        "train-00001-of-00002.gz": gzip.compress(encode_records(*map(make_raw_example, [0, 1] * 5, range(10, 20)))),
        "flowers_validation_1.tfrecord": encode_records(*map(make_raw_example, [0, 1, 1], range(20, 23))),
        "notes.txt": b"not records",
    }
    for name, content in files.items():
        (source / name).write_bytes(content)
        (parse_storage_path(bucket) / name).write(content)

    dataset = run_prepare("tfrecord", source)

    assert (sum(dataset.metadata.splits.values()), dataset.metadata.splits["test"]) == (23, 3)
    images, labels = dataset.load_splits("test")
    assert images[:, :, 1, 3].tolist() == [[label, 100, 200] for label in labels]
    assert run_prepare("tfrecord", bucket, "remote").metadata.files == dataset.metadata.files


@pytest.mark.parametrize(
    ("content", "source_labels", "directory"),
    [
        (b"\xef\xbb\xbfrose\r\n\r\ntulip\r\n\r\n", [0, 1], ".."),
        (b"1:tulip\n0:rose\n", [0, 1], "."),
        (b"rose\ntulip", [1, 2], "."),
    ],
    ids=["parent-directory", "indexed", "one-based-labels"],
)
def test_labels_txt_provides_class_names(run_prepare, source, content, source_labels, directory):
    (source / "a.tfrecord").write_bytes(encode_records(*map(make_raw_example, source_labels * 3)))
    (source / directory / "labels.txt").write_bytes(content)
    dataset = run_prepare("tfrecord", source)
    images, labels = dataset.load_splits("train", "test")
    assert dataset.metadata.classes == ["rose", "tulip"]
    assert (images[:, 0, 0, 0] == labels + source_labels[0]).all()


@pytest.mark.parametrize(
    ("features", "settings"),
    [
        ({"jpeg_bytes": encode_image(PIXELS), "id": b"a1"}, {}),
        ({"mask": encode_image(PIXELS[::-1]), "scan": encode_image(PIXELS)}, {"image_key": "scan"}),
        ({"image_raw": FLOAT_PIXELS.tobytes(), **SIZE_FEATURES}, {"raw_type": "float32"}),
        ({"image": (FLOAT_PIXELS * 2 - 1).astype("<f8").tobytes(), "shape": [5, 6, 1], "dtype": b"float64"}, {}),
        ({"pixels": (PIXELS.astype("<u2") * 257).tobytes()}, {"raw_shape": "5,6", "raw_type": "uint16"}),
        ({"image": np.stack([PIXELS, PIXELS * 0, PIXELS * 0]).tobytes()}, {"raw_shape": "3,5,6"}),
        ({"image": FLOAT_PIXELS.ravel().tolist(), **SIZE_FEATURES}, {}),
        ({"image": PIXELS.ravel().tolist(), "rows": 5, "cols": 6}, {}),
        ({"image": encode_float32_tensor(FLOAT_PIXELS)}, {}),
    ],
)
def test_image_is_read_from_custom_keys_and_encodings(run_prepare, source, features, settings):
    (source / "a.tfrec").write_bytes(encode_records(features | {"class": 0}, features | {"class": 1}))
    images, _ = run_prepare("tfrecord", source, **settings).load_splits("train")
    assert np.array_equal(images[0, 0], PIXELS)


@pytest.mark.parametrize(
    ("label_features", "settings", "expected_classes"),
    [
        ([{"target": 0}, {"target": 2}], {}, ["class 0", "class 1", "class 2"]),
        ([{"species": b"ant"}, {"species": b"bee"}], {}, ["ant", "bee"]),
        ([{"label": [1.0, 0.0]}, {"label": [0.0, 1.0]}], {}, ["class 0", "class 1"]),
        ([{"age": 9, "sex": 0}, {"age": 5, "sex": 1}], {"label_key": "sex"}, ["class 0", "class 1"]),
        ([{"label": 0, "class_name": b"wasp"}, {"label": 1, "class_name": b"bee"}], {}, ["wasp", "bee"]),
    ],
)
def test_label_is_read_from_custom_keys_and_encodings(run_prepare, source, label_features, settings, expected_classes):
    image_features = [{"image": encode_image(PIXELS)}, {"image": encode_image(~PIXELS)}]
    (source / "a.tfrec").write_bytes(encode_records(*map(dict.__or__, image_features, label_features)))
    dataset = run_prepare("folder", source, **settings)
    images, labels = dataset.load_splits("train")
    assert dataset.metadata.classes == expected_classes
    assert sorted(zip(images[:, 0, 0, 0], labels, strict=True)) == [(0, 0), (255, len(expected_classes) - 1)]


def test_corrupt_records_are_reported_together_and_can_be_skipped(run_prepare, source):
    records = [bytearray(encode_records(make_raw_example(index % 2, index))) for index in range(10)]
    records[2][20] ^= 1
    records[5][20] ^= 1
    (source / "train.tfrecord").write_bytes(b"".join(records))
    (source / "test.tfrecord").write_bytes(encode_records({"image": encode_image(PIXELS), "id": b"unlabeled"}))
    with pytest.raises(InputError, match=r"(?s)record 2, is corrupt.*record 5, is corrupt"):
        run_prepare("tfrecord", source)
    metadata = run_prepare("tfrecord", source, skip_unreadable=True).metadata
    assert (sum(metadata.splits.values()), metadata.left_out.unreadable, metadata.left_out.unlabelled) == (8, 2, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            encode_records(make_raw_example(0), make_raw_example(1, height=3)),
            r"record 1, .* 24 bytes are not raw pixels of shape \(3, 4, 3\)",
        ),
        (encode_records(make_raw_example(1), {"image/encoded": b"junk", "label": 0}), "record 1, is corrupt"),
        (
            encode_records({"a": b"one", "b": b"two", "label": 0}),
            r"its keys are \['a', 'b', 'label'\], so set image_key",
        ),
        (encode_records(make_raw_example(0) | {"label": [3, 4]}), "must have one number or name"),
        (encode_records(make_raw_example(0) | {"label": -1}), "label -1, but integer labels must be non-negative"),
        (encode_records(make_raw_example(0), make_raw_example(5)), "label 5, but .*labels.txt lists 2 classes"),
        (encode_records(*[make_raw_example(0)] * 3), "has only 'rose'"),
        (
            encode_records({"image_raw": FLOAT_PIXELS.tobytes(), "label": 0, **SIZE_FEATURES}),
            "4 bytes per element.*set raw_type",
        ),
        (encode_records({"image": bytes(3072), "label": 0}), "set raw_shape"),
        (encode_records({"image": encode_image(PIXELS), "age": 1, "sex": 0}), "set label_key"),
        (b"", "contains no labeled records"),
        (gzip.compress(encode_records(make_raw_example(0)))[:-5], "not a valid archive or compressed file"),
        (gzip.compress(bytes(2**23)), "unpacks to more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_records_are_rejected(run_prepare, source, monkeypatch, content, message):
    monkeypatch.setattr(archive, "_MIN_UNPACKED_LIMIT_BYTES", 2**20)
    (source / "a.tfrecord").write_bytes(content)
    (source / "labels.txt").write_text("rose\ntulip\n")
    with pytest.raises(InputError, match=message):
        run_prepare("tfrecord", source)
