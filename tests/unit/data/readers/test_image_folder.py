"""Tests of `dataset=folder` on directories and buckets."""

import numpy as np
import pytest
from minio import Minio
from PIL import Image

from tests.fixtures.image_sources import encode_image, write_files
from trainyard.data import prepared_dataset
from trainyard.data.prepared_dataset import SPLITS
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path


def write_classes(directory, images_per_class=10, **gray_level_by_class):
    """Write 6x4 images that are filled with the gray level of their class. The second pixel is the image's index."""
    for class_name, gray_level in gray_level_by_class.items():
        (directory / class_name).mkdir(parents=True)
        for index in range(images_per_class):
            image = Image.new("L", (6, 4), gray_level)
            image.putpixel((1, 0), index)
            image.save(directory / class_name / f"{index}.png")
    return directory


def test_source_without_splits_gets_disjoint_seeded_splits(run_prepare, tmp_path):
    source = write_classes(tmp_path / "source", 20, dog=200, cat=100)
    dataset = run_prepare("folder", source)

    assert (dataset.metadata.classes, dataset.metadata.image_shape) == (["cat", "dog"], (1, 4, 6))
    assert sum(dataset.metadata.splits.values()) == 40
    assert dataset.metadata.class_counts == {
        split: np.bincount(dataset.load_splits(split)[1], minlength=2).tolist() for split in SPLITS
    }
    images, labels = dataset.load_splits(*SPLITS)
    assert (images[:, 0, 0, 0] == 100 * (labels + 1)).all()
    assert len({image.tobytes() for image in images}) == 40
    assert run_prepare("folder", source, "same-seed").metadata.files == dataset.metadata.files
    assert run_prepare("folder", source, "other-seed", seed=1).metadata.files != dataset.metadata.files


def test_mixed_formats_are_read_and_system_files_are_ignored(run_prepare, tmp_path, capsys):
    source = write_classes(tmp_path / "source", 3, cat=100, train=200)
    Image.new("CMYK", (40, 30), (9, 9, 200, 0)).save(source / "cat/HOLIDAY.JPG")
    (source / "cat/2019").mkdir()
    Image.new("RGBA", (9, 50)).save(source / "cat/2019/nested.Png")
    hidden_files = [".DS_Store", "cat/._0.png", "__MACOSX/cat/0.png", ".ipynb_checkpoints/0.png"]
    write_files(source, dict.fromkeys([*hidden_files, "cat/Thumbs.db", "a.txt"], b"not an image"))

    metadata = run_prepare("folder", source).metadata

    assert (metadata.classes, metadata.image_shape, sum(metadata.splits.values())) == (["cat", "train"], (3, 4, 4), 8)
    assert "neither images nor label tables: 2," in capsys.readouterr().err


@pytest.mark.parametrize("truncated_size", [0, 10, 50])
def test_corrupt_image_error_names_the_file(run_prepare, tmp_path, truncated_size):
    path = write_classes(tmp_path / "source", cat=100, dog=200) / "dog/3.png"
    path.write_bytes(path.read_bytes()[:truncated_size])
    with pytest.raises(InputError, match=r"dog/3\.png is .*corrupt"):
        run_prepare("folder", tmp_path / "source")
    assert not (tmp_path / "prepared/result.json").exists()


@pytest.mark.parametrize(
    ("write_source", "message"),
    [
        (lambda source: None, "does not exist, or is empty"),
        (lambda source: write_classes(source, cat=1), "2 to 100,000 classes|no class directories"),
        (
            lambda source: (write_classes(source / "train", cat=1, dog=2), write_classes(source / "test", cow=3)),
            "'cow', which has no training images",
        ),
        (lambda source: write_classes(source.parent, source=1), "no class directories"),
    ],
    ids=["missing-source", "single-class", "test-only-class", "flat-directory"],
)
def test_source_without_trainable_classes_is_rejected(run_prepare, tmp_path, write_source, message):
    write_source(tmp_path / "source")
    with pytest.raises(InputError, match=message):
        run_prepare("folder", tmp_path / "source")


@pytest.mark.parametrize("image_size", [(), 4])
def test_bucket_matches_directory_and_downloads_each_object_once(
    run_prepare, tmp_path, bucket, monkeypatch, image_size
):
    source = write_classes(tmp_path / "source", 4, cat=100, dog=200)
    Image.fromarray(np.arange(24, dtype=np.uint16).reshape(4, 6) * 40).save(source / "cat/16-bit.png")
    Image.new("RGBA", (6, 4), (255, 255, 255, 99)).save(source / "dog/transparent.png")
    names = list(parse_storage_path(source).list_files())
    for name in names:
        (parse_storage_path(bucket) / name).write((source / name).read_bytes())
    downloaded_names = []
    get_object = Minio.get_object

    def record_get_object(client, bucket_name, object_name):
        downloaded_names.append(object_name)
        return get_object(client, bucket_name, object_name)

    monkeypatch.setattr(Minio, "get_object", record_get_object)

    remote_metadata = run_prepare("folder", bucket, image_size=image_size).metadata

    assert sorted(downloaded_names) == names
    local_metadata = run_prepare("folder", source, "local", image_size=image_size).metadata
    assert remote_metadata.data_info.digest == local_metadata.data_info.digest


def test_unreadable_files_are_reported_together_and_can_be_skipped(run_prepare, tmp_path):
    source = write_classes(tmp_path / "source", cat=100, dog=200)
    expected = run_prepare("folder", source).metadata
    files_before = parse_storage_path(tmp_path / "prepared").list_files()
    (source / "cat/empty.jpg").touch()
    (source / "cat/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype="u1")
    (source / "dog/truncated.png").write_bytes(encode_image(noise)[:999])
    (source / "dog/linked.png").symlink_to("../../unmounted/1.png")
    (source / "fox").symlink_to("../unmounted")

    with pytest.raises(InputError, match=r"5 images .*skip_unreadable") as exc_info:
        run_prepare("folder", source)
    assert all(
        name in str(exc_info.value) for name in ("empty.jpg", "phone.HEIC", "truncated.png", "linked.png", "fox")
    )
    assert parse_storage_path(tmp_path / "prepared").list_files() == files_before

    metadata = run_prepare("folder", source, skip_unreadable=True).metadata
    assert (metadata.files, metadata.left_out.unreadable) == (expected.files, 5)


def test_nested_output_directory_and_symlink_cycle_are_not_classes(run_prepare, tmp_path):
    source = write_classes(tmp_path / "source", cat=100, dog=200)
    (source / "cat/cycle").symlink_to("..")
    (source / "dog/0.png").rename(source / "dog/no extension")
    for _ in range(2):
        metadata = run_prepare("folder", source, "source/prepared").metadata
        assert (metadata.classes, sum(metadata.splits.values())) == (["cat", "dog"], 20)


@pytest.mark.parametrize(
    ("directory", "expected_name"), [("pets", "pets"), ("pets/images", "pets"), ("v1.2 pets", "v1.2 pets")]
)
def test_dataset_name_defaults_to_source_directory(run_prepare, tmp_path, directory, expected_name):
    source = write_classes(tmp_path / directory, 2, cat=100, dog=200)
    assert run_prepare("folder", source).metadata.data_info.name == expected_name
    assert run_prepare("folder", source, name="Custom").metadata.data_info.name == "Custom"


@pytest.mark.parametrize(
    ("setting", "value"), [("raw_type", "uint16"), ("label_key", "kind"), ("pixel_range", "0,100")]
)
def test_inapplicable_setting_is_rejected(run_prepare, tmp_path, setting, value):
    with pytest.raises(InputError, match=f"{setting} does not apply"):
        run_prepare("folder", write_classes(tmp_path / "source", 2, cat=100, dog=200), **{setting: value})


@pytest.mark.parametrize(("start", "stop"), [(0, None), (3, 4), (5, 10), (7, 1000), (4, 4)])
def test_iter_chunks_yields_requested_rows_in_bounded_chunks(run_prepare, tmp_path, monkeypatch, start, stop):
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 5 * 24)  # five images per file
    dataset = run_prepare("folder", write_classes(tmp_path / "source", 20, cat=100, dog=200))
    all_images = np.concatenate([dataset.read_file(file)[0] for file in dataset.list_files("train")])
    chunks = [images for images, _ in dataset.iter_chunks("train", start, stop)]
    assert all(0 < len(chunk) <= 5 for chunk in chunks)
    assert [image.tobytes() for chunk in chunks for image in chunk] == [
        image.tobytes() for image in all_images[start:stop]
    ]
