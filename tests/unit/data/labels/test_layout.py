"""Tests of inferring classes and splits from directory names."""

import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.image_sources import make_image_names, read_assignments, write_files
from trainyard.data.labels.layout import SplitMatcher, label_directories
from trainyard.errors import InputError

#: A layout is a space-separated list of `directory=expected_class`. The suffix `!` marks the test split and `?` the
#: validation split. An empty class means that the directory's images are excluded.
LAYOUTS = [
    "training_set/cat=cat training_set/dog=dog test_set/cat=cat! test_set/dog=dog!",
    "Train/cat=cat Train/dog=dog Valid/cat=cat? TestImages/Dog=dog!",
    "train/cat=cat train/dog=dog val/cat=cat!",
    "trainset/cat=cat trainset/dog=dog hold-out/dog/2019=dog!",
    "seg_train/seg_train/cat=cat seg_train/seg_train/dog=dog seg_test/seg_test/cat=cat! seg_pred/seg_pred=",
    "pets/v2/train2017/cat=cat pets/v2/train2017/dog=dog pets/v2/test2017/cat=cat! pets/docs=",
    "train/car=car train/train=train test/car=car! test/train=train!",
    "train/photo=photo train/sketch=sketch test/photo=photo!",
    "train/cat=cat train/dog=dog val/cat=cat! test/unknown=",
    "cat/train=cat cat/test=cat! dog/Training=dog dog/val=dog? dog/testing=dog! fox=fox",
    "all/cat/images/train=cat all/cat/images/cat_test=cat! all/dog/train=dog",
    "car/train=car car/test=car! train/train=train train/test=train!",
    "train_cats=cats train_dogs=dogs test_cats=cats! test_dogs=dogs!",
    "car=car train=train train/2019=train bullet_train=bullet_train test_tube=test_tube",
    "cat/2019=cat cat/2020=cat dog/2019=dog dog/2020=dog",
    "cat/tabby=cat cat/manx=cat dog/pug=dog dog/collie=dog",
    "pets/cat=cat pets/dog=dog",
    "train/cat=cat train/dog=dog",
    "images/cat=cat images/dog=dog masks/cat= masks/dog=",
]
#: Each entry is a layout, and the setting and value that resolve its ambiguity.
AMBIGUOUS_LAYOUTS = [
    ("site1/cat=cat site1/dog=dog site2/cat=cat site2/dog=dog", "layout", "*/class"),
    ("zip/cat/left=cat zip/cat/right=cat zip/dog/left=dog zip/dog/right=dog", "layout", "class"),
    ("lernen/cat=cat lernen/dog=dog probe/cat=cat! probe/dog=dog!", "split_names", "lernen:train,probe:test"),
    ("train/cat=cat train/dog=dog test/cat=cat! extra/cat=cat", "split_names", "extra:train"),
    ("train/cat=cat train/dog=dog test/cat=cat! extra/cat=", "split_names", "extra:none"),
    ("train=train test=test", "layout", "class"),
    ("train=train test=test cat=cat", "layout", "class"),
    ("train/steam=train train/diesel=train car=car", "layout", "class"),
    (
        "v1/train/a=a v1/train/b=b v1/test/a=a! v1/test/b=b! v2/train/a=a v2/train/b=b v2/test/a=a! v2/test/b=b!",
        "layout",
        "*/split/class",
    ),
]


def write_layout(root, layout):
    return write_files(root, [name for entry in layout.split() for name in make_image_names(entry.partition("=")[0])])


def assert_matches_layout(dataset, layout):
    """Assert each image's class and split. If `layout` has no test directory, any split is accepted."""
    expected = dict(entry.split("=") for entry in layout.split())
    assignments = read_assignments(dataset)
    expected_names = {name for directory, label in expected.items() if label for name in make_image_names(directory)}
    assert set(assignments) == expected_names
    for name, (split, label) in assignments.items():
        suffix = {"test": "!", "validation": "?", "train": ""}[split] if "!" in layout else ""
        assert label + suffix == expected[posixpath.dirname(name)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_classes_and_splits_are_inferred(run_prepare, tmp_path, layout):
    assert_matches_layout(run_prepare("folder", write_layout(tmp_path / "source", layout), validation=0), layout)


@pytest.mark.parametrize(("layout", "setting", "value"), AMBIGUOUS_LAYOUTS)
def test_ambiguous_layout_error_names_the_resolving_setting(run_prepare, tmp_path, layout, setting, value):
    source = write_layout(tmp_path / "source", layout)
    with pytest.raises(InputError, match=f"{setting}="):
        run_prepare("folder", source)
    assert_matches_layout(run_prepare("folder", source, validation=0, **{setting: value}), layout)


@given(
    wrappers=st.lists(st.sampled_from(["pets", "data", "v2", "images"]), max_size=2),
    classes=st.sets(st.sampled_from(["cat", "0", "test_tube", "train", "sample", "Cat 2"]), min_size=2),
    splits=st.sampled_from([("train", "test"), ("TrainingSet", "val"), ("a_train", "a_test"), ("train2017", "Eval")]),
    subdirectories=st.sampled_from([(), ("images",), ("2019",)]),
    is_split_first=st.booleans(),
)
def test_split_and_class_levels_are_never_swapped(wrappers, classes, splits, subdirectories, is_split_first):
    expected = {
        (*wrappers, *((split, label) if is_split_first else (label, split)), *subdirectories): (
            label,
            split == splits[0],
        )
        for label in classes
        for split in splits
    }
    labels = label_directories(expected, None, SplitMatcher({}))
    assert {directory: (entry.label, entry.split == "train") for directory, entry in labels.items()} == expected
