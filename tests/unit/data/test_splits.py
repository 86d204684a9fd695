"""Tests of content-based split assignment and of duplicate exclusion."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.fixtures.image_sources import encode_image, generate_pixels, make_image_names, read_assignments, write_files
from trainyard.data.prepared_dataset import SPLITS
from trainyard.data.splits import assign_splits
from trainyard.errors import InputError
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.training.plan import TrainingPlan

ENCODER_BY_EXTENSION = {
    "png": encode_image,
    "bmp": lambda pixels: encode_image(pixels, "BMP"),
    "tif": lambda pixels: encode_image(Image.fromarray(pixels).convert("RGBA"), "TIFF"),
}


def read_split_by_content(dataset):
    """Return the split of each distinct image, and assert that no image occurs in two splits."""
    split_by_content = {}
    for split in SPLITS:
        for image in dataset.load_splits(split)[0]:
            assert split_by_content.setdefault(image.tobytes(), split) == split, "an image occurs in two splits"
    return split_by_content


def assign_random_images(labels, digest_seed, **overrides):
    """Return the split of each of `labels`. An image's digest depends only on `digest_seed` and on its index."""
    digests = np.random.default_rng(digest_seed).integers(2**64, size=(len(labels), 2), dtype=np.uint64)
    splits = np.empty(len(labels), object)
    for split, rows in assign_splits(["train"] * len(labels), labels, digests, PrepareSettings(**overrides)).items():
        splits[rows] = split
    return splits


def count_by_class(labels, splits):
    return {split: np.bincount(labels[splits == split], minlength=labels.max() + 1) for split in SPLITS}


def test_renaming_converting_and_duplicating_images_moves_none(run_prepare, tmp_path):
    def prepare_splits(name, extensions):
        files = {
            f"{key % 2}/{name}-{key}.{extension}": ENCODER_BY_EXTENSION[extension](generate_pixels(key))
            for key in range(40)
            for extension in extensions[: 1 + key % 3]
        }
        return read_split_by_content(run_prepare("folder", write_files(tmp_path / name, files)))

    assert prepare_splits("original", ["png"]) == prepare_splits("edited", ["bmp", "tif", "png"])


@given(st.integers(0, 2**32), st.sampled_from([0.001, 0.1, 0.4]), st.sampled_from([0, 0.01, 0.1]))
def test_every_class_gets_its_minimum_counts(seed, test, validation):
    class_sizes = np.arange(1, 60)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    counts = count_by_class(labels, assign_random_images(labels, seed, test=test, validation=validation))
    assert (sum(counts.values()) == class_sizes).all()
    assert (counts["test"] >= np.minimum(5, (class_sizes * max(test, 0.25)).astype(int))).all()
    assert (counts["train"] >= 1).all()
    if validation:
        assert (counts["validation"] >= np.minimum(3, (class_sizes - counts["test"]) // 4)).all()
    else:
        assert not counts["validation"].any()


def test_minimum_counts_leave_most_of_a_class_for_training():
    class_sizes = np.array([1, 3, 4, 5, 12, 16, 20, 100])
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    counts = count_by_class(labels, assign_random_images(labels, 0, test=1e-9, validation=1e-9))
    assert {split: values.tolist() for split, values in counts.items()} == {
        "train": [1, 3, 3, 3, 7, 9, 12, 92],
        "validation": [0, 0, 0, 1, 2, 3, 3, 3],
        "test": [0, 0, 1, 1, 3, 4, 5, 5],
    }


@given(st.integers(0, 2**32), st.sampled_from([0.01, 0.1, 0.3]), st.lists(st.integers(1, 300), min_size=1, max_size=6))
def test_growth_never_holds_out_a_training_image_of_a_class_that_has_its_minimum(seed, test, added_counts):
    image_counts = np.cumsum([150, *added_counts])
    labels = np.random.default_rng(seed).integers(10, size=image_counts[-1])
    for before, after in itertools.pairwise(assign_random_images(labels[:n], seed, test=test) for n in image_counts):
        old_labels, after = labels[: len(before)], after[: len(before)]
        counts = count_by_class(old_labels, before)
        has_minimum = ((counts["test"] >= 5) & (counts["validation"] >= 3) & (counts["train"] > 1))[old_labels]
        assert (after[has_minimum & (before == "train")] == "train").all()
        assert (before[has_minimum & (after == "test")] == "test").all()


@given(st.integers(0, 2**63 - 1))
def test_large_classes_match_the_fractions_and_keep_their_assignment(seed):
    labels = np.arange(4000) % 2
    full, subset = (assign_random_images(labels[:count], seed, seed=seed, test=0.2) for count in (4000, 1000))
    assert [np.sum(full == split) for split in SPLITS] == pytest.approx([2880, 320, 800], abs=130)
    assert subset.tolist() == full[:1000].tolist()


def test_split_assignment_is_stable_across_releases(run_prepare, tmp_path):
    files = {f"{index % 2}/{index}.png": encode_image(np.eye(4, dtype=np.uint8) * index) for index in range(40)}
    dataset = run_prepare("folder", write_files(tmp_path / "source", files))
    test_names = dataset.read_image_names("test")
    assert {"0/28.png", "0/24.png"} < set(test_names)  # the test images of version 0.3
    assert sorted(int(Path(name).stem) for name in test_names) == [0, 4, 7, 9, 15, 17, 23, 24, 28, 34]


@pytest.mark.parametrize("size", [40, 600])
def test_jpeg_split_is_independent_of_metadata_and_image_size(run_prepare, tmp_path, size):
    jpegs = {
        name: encode_image(Image.fromarray(generate_pixels(name)).resize((size, size)), "JPEG")
        for name in make_image_names("a b", 6)
    }
    original = run_prepare("folder", write_files(tmp_path / "plain", jpegs), "original", image_size=32, test=0.4)
    comment_segment = b"\xff\xfe\x00\x08\xff\xda\xff\xd9hi"  # contains the bytes of the SOS and EOI markers
    tagged_jpegs = {name: jpeg[:2] + comment_segment + jpeg[2:] + b"trailer" for name, jpeg in jpegs.items()}
    tagged = run_prepare("folder", write_files(tmp_path / "tagged", tagged_jpegs), image_size=4, test=0.4)
    assert read_assignments(original) == read_assignments(tagged)
    assert tagged.exclude_images(original.read_digests("test"), "test").read_image_names("test") == []


def test_duplicates_of_held_out_images_are_excluded_and_counted(run_prepare, tmp_path):
    files = dict.fromkeys(make_image_names("train/a train/b val/a val/b test/a test/b"))
    files["train/a/duplicate-of-test.bmp"] = encode_image(generate_pixels("test/a/0.png"), "BMP")
    files["train/a/duplicate-of-test-mislabeled.png"] = encode_image(generate_pixels("test/b/1.png"))
    files["val/b/duplicate-of-test.png"] = encode_image(generate_pixels("test/b/1.png"))
    files["train/b/duplicate-of-val.png"] = encode_image(generate_pixels("val/b/0.png"))
    dataset = run_prepare("folder", write_files(tmp_path / "source", files))
    assert (dataset.metadata.splits, dataset.metadata.left_out.copies) == (dict.fromkeys(SPLITS, 4), 4)
    assert not [name for name in read_assignments(dataset) if "duplicate" in name]


def test_training_split_of_only_duplicates_becomes_empty(run_prepare, tmp_path):
    source = write_files(tmp_path / "source", make_image_names("train/a train/b"))
    shutil.copytree(source / "train", source / "test")
    metadata = run_prepare("folder", source).metadata
    assert metadata.splits == {"train": 0, "validation": 0, "test": metadata.left_out.copies}
    with pytest.raises(InputError, match="no training images"):
        TrainingPlan.fit_to_dataset(load_recipe("sample"), metadata)


@given(st.integers(0, 2**32), st.integers(2, 4), st.integers(2, 3))
def test_small_dataset_keeps_all_training_classes_and_a_test_image(seed, class_count, images_per_class):
    image_count = class_count * images_per_class
    digests = np.random.default_rng(seed).integers(2**64, size=(image_count, 2), dtype=np.uint64)
    labels = np.arange(image_count) % class_count
    rows_by_split = assign_splits(["train"] * image_count, labels, digests, PrepareSettings(test=0.3))
    assert len(set(labels[rows_by_split["train"]])) == class_count
    assert len(rows_by_split["test"]) > 0
    assert sorted(np.concatenate(list(rows_by_split.values()))) == list(range(image_count))
