"""Tests of label table parsing, and of merging tables with the directory layout."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fixtures.image_sources import make_image_names, read_assignments, write_files
from trainyard.data.labels.class_names import parse_class_names
from trainyard.data.labels.label_tables import ImagePathResolver, parse_label_table
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

FLAT_IMAGES = ["images/001.png", "images/002.png", "images/003.png"]
SPLIT_IMAGES = ["train/1.png", "train/2.png", "test/1.png"]
EXPECTED_LABELS = ["cat", "café", "cat"]
#: Each table assigns `EXPECTED_LABELS` to `FLAT_IMAGES`.
TABLES = {
    "plain": "file,label\n001.png,cat\n002.png,café\n003.png,cat\n",
    "no-header": "images/001.png,cat\nimages/002.png,café\nimages/003.png,cat",
    "german-excel": "Datei;Tierart\r\n001.png;cat\r\n002.png;café\r\n003.png;cat\r\n;\r\n".encode("cp1252"),
    "utf-16-tsv": "Label\tFile Name\r\ncat\t001.PNG\r\ncafé\t002.png\r\ncat \t003.png\r\n".encode("utf-16"),
    "title-and-total-rows": "\ufeffsep=,\nPets,\n,\nimage,class\n001.png, cat\n\n002.png, café\n3, cat\nTotal,3",
    "no-leading-zeros": "id,label\n1,cat\n2,café\n3,cat\n",
    "pandas-index": ",id,kind\n0,003,cat\n1,002,café\n2,001,cat\n",
    "external-paths": 'path,label\n"C:\\My, pets\\001.png",cat\n/me/images/002.png,café\n.\\images\\003.png,cat',
    "space-delimited": "001.png cat\n002.png café\n003.png cat\n",
    "extra-columns": "id,filename,width,label\n3,001.png,4,cat\n1,002.png,4,café\n2,003.png,4,cat\n",
    "one-hot": "filename, cat, café\n001.png, 1, 0\n002.png, 0, 1.0\n003.png, 1, 0\n",
    "indices-and-names": "file,label,class_name\n001.png,0,cat\n002.png,1.0,café\n003.png,0,cat\n",
    "scientific-notation": "file,label,class_name\n1,0.000e+00,cat\n2,1.000e+00,café\n3,0,cat\n",
    "continuous-column": "file,kilos,animal\n1,4.5,cat\n2,3,café\n3,2,cat\n",
    "duplicate-header-and-row": "file,label\n001.png,cat\nfile,label\n002.png,café\n003.png,cat\n003.png,cat\n",
}


def read_labels_by_name(dataset):
    return {name: label for name, (_, label) in read_assignments(dataset).items()}


def write_source(tmp_path, image_names, tables):
    return write_files(tmp_path / "source", dict.fromkeys(image_names) | tables)


@pytest.mark.parametrize("variant", TABLES)
def test_table_variants_produce_the_same_labels(run_prepare, tmp_path, variant):
    dataset = run_prepare("folder", write_source(tmp_path, FLAT_IMAGES, {"labels.csv": TABLES[variant]}))
    assert read_labels_by_name(dataset) == dict(zip(FLAT_IMAGES, EXPECTED_LABELS, strict=True))


def test_table_can_be_the_source_an_external_file_or_json_lines(run_prepare, tmp_path):
    source = write_source(tmp_path, FLAT_IMAGES, {"labels.csv": TABLES["plain"]})
    expected = run_prepare("folder", source).metadata.files
    assert run_prepare("folder", source / "labels.csv").metadata.files == expected
    external_table = (source / "labels.csv").rename(tmp_path / "labels.csv")
    assert run_prepare("folder", source, labels=str(external_table)).metadata.files == expected
    lines = [
        json.dumps({"file_name": f"00{number}.png", "label": label}, ensure_ascii=False)
        for number, label in enumerate(EXPECTED_LABELS, 1)
    ]
    write_files(source, {"images/metadata.jsonl": "\n".join(lines)})
    assert run_prepare("folder", source).metadata.files == expected


@pytest.mark.parametrize(
    ("image_names", "tables"),
    [
        (FLAT_IMAGES, {"a.csv": "file,label,split\n1,a,Train\n2,b,train\n3,b,TEST"}),
        (FLAT_IMAGES, {"a.csv": "file,label,is_valid\n1,a,False\n2,b,False\n3,b,True"}),
        (FLAT_IMAGES, {"train.csv": "001.png,a\n002.png,b", "val.csv": "003.png,b"}),
        (FLAT_IMAGES, {"a.csv": "file,label\n1,a\n2,b\n3,b", "lists/test.txt": "003.png"}),
        (["a/1.png", "b/1.png", "b/2.png"], {"meta/train.txt": "a/1\nb/1", "meta/test.txt": "b/2"}),
        (SPLIT_IMAGES, {"train.csv": "id,y\n1,a\n2,b", "test.csv": "id,y\n1,b"}),
        (SPLIT_IMAGES, {"a.csv": "train/1.png,a\ntrain/2.png,b\ntest/1.png,b"}),
        (["train/a/1.png", "train/b/1.png", "test/1.png"], {"test/_classes.csv": "filename,a,b\n1.png,0,1"}),
    ],
)
def test_splits_are_read_from_column_table_name_or_directory(run_prepare, tmp_path, image_names, tables):
    assignments = read_assignments(run_prepare("folder", write_source(tmp_path, image_names, tables), validation=0))
    assert [assignments[name] for name in image_names] == [("train", "a"), ("train", "b"), ("test", "b")]


def test_kaggle_layout_excludes_unlabeled_test_images(run_prepare, tmp_path):
    tables = {
        "labels.csv": "id,label\n0,1\n1,0\n2,1\n3,0\n",
        "test.csv": "id\n0\n1\n2\n3",
        "sample_submission.csv": "id,label\n0,0\n1,0\n2,0\n3,0",
        "classes.txt": "0 dog\n1 cat",
    }
    dataset = run_prepare("folder", write_source(tmp_path, make_image_names("train test", 4), tables))
    assert read_labels_by_name(dataset) == {f"train/{index}.png": ["cat", "dog"][index % 2] for index in range(4)}
    assert (dataset.metadata.classes, dataset.metadata.left_out.unlabelled) == (["dog", "cat"], 4)


@pytest.mark.parametrize("marker", ["", "NaN", "#N/A", "#DIV/0!", "-1"])
def test_missing_value_marker_is_not_a_class(run_prepare, tmp_path, marker):
    table = f"file,label,split\n001.png,0,train\n002.png,1,train\n003.png,{marker},test"
    metadata = run_prepare("folder", write_source(tmp_path, FLAT_IMAGES, {"a.csv": table})).metadata
    assert (metadata.classes, metadata.left_out.unlabelled) == (["0", "1"], 1)


def test_tiny_imagenet_layout_uses_val_annotations_as_test_labels(run_prepare, tmp_path):
    image_names = make_image_names("tiny/train/n01/images tiny/train/n02/images tiny/val/images tiny/test/images")
    tables = {
        "tiny/val/val_annotations.txt": "0.png\tn02\t0\t3\t44\t62\n1.png\tn01\t5\t0\t63\t60\n",
        "tiny/train/n01/n01_boxes.txt": "0.png\t0\t10\t63\t58\n",
        "tiny/wnids.txt": "n02\nn01\n",
        "tiny/words.txt": "n01\tgoldfish, Carassius auratus\nn02\tbullfrog\n",
    }
    dataset = run_prepare("folder", write_source(tmp_path, image_names, tables))
    test_labels = {name: label for name, (split, label) in read_assignments(dataset).items() if split == "test"}
    assert test_labels == {"tiny/val/images/0.png": "n02", "tiny/val/images/1.png": "n01"}
    assert (sum(dataset.metadata.splits.values()), dataset.metadata.left_out.unlabelled) == (6, 2)


@pytest.mark.parametrize(
    ("directories", "table", "expected_classes"),
    [
        ("cat dog", "file,author\ncat/0.png,Ann\ncat/1.png,Bo\ndog/0.png,Ann", ["cat", "dog"]),
        ("cat dog", "file,label\ncat/0.png,1\ndog/0.png,0", ["dog", "cat"]),
        ("monday tuesday", "file,label\nmonday/0.png,a\nmonday/1.png,b\ntuesday/0.png,b", ["a", "b"]),
    ],
)
def test_table_overrides_directories_only_with_label_column(
    run_prepare, tmp_path, directories, table, expected_classes
):
    source = write_source(tmp_path, make_image_names(directories), {"a.csv": table})
    assert run_prepare("folder", source).metadata.classes == expected_classes


@pytest.mark.parametrize(
    ("image_names", "table", "message", "resolving_settings"),
    [
        pytest.param(
            FLAT_IMAGES,
            "file,color,animal\n1,red,a\n2,tan,b\n3,red,b",
            "set label_key to one of color, animal",
            {"label_key": "animal"},
            id="ambiguous-label-column",
        ),
        pytest.param(
            FLAT_IMAGES,
            "file,label,fold,split\n1,a,0,A\n2,b,0,A\n3,b,0,B",
            "line 2, has the unknown split 'A'",
            {"split_names": "A:train,B:test"},
            id="unknown-split",
        ),
        pytest.param(
            FLAT_IMAGES,
            "file,label\n1,a\n2,b\n3,b\n4,a\n5.png,a",
            r"(?s)line 5, refers to '4'.*line 6, refers to '5.png'",
            {"skip_unreadable": True},
            id="missing-images",
        ),
        pytest.param(
            ["a/1.png", "b/2.png", "a/3.png"],
            "a/1.png,a\nb/2.png,b\na/3.png,b",
            "set labels to that file",
            {"labels": "a.csv"},
            id="conflict-with-directory",
        ),
        pytest.param(
            ["a/1.png", "b/2.png", "b/3.png"],
            "file,label\na/1.png,a\nb/2.png,b\nb/1.png,b\nb/3.png,b",
            "'b/1.png', which is missing",
            {"skip_unreadable": True},
            id="stem-exists-in-other-directory",
        ),
        pytest.param(FLAT_IMAGES, "file,label\n1,a\n2,b\n3,b\n1,b", "exactly one class", None, id="two-labels"),
        pytest.param(FLAT_IMAGES, "file,label\n1,cat\n2,Cat\n3,dog", "differ only in case", None, id="mixed-case"),
        pytest.param(
            ["x/1.png", "y/1.png"], "file,label\n1.png,a", "could be x/1.png or y/1.png", None, id="ambiguous-path"
        ),
    ],
)
def test_invalid_table_is_rejected_until_a_setting_resolves_it(
    run_prepare, tmp_path, image_names, table, message, resolving_settings
):
    source = write_source(tmp_path, image_names, {"a.csv": table})
    with pytest.raises(InputError, match=message):
        run_prepare("folder", source)
    if resolving_settings:
        dataset = run_prepare("folder", source, **resolving_settings)
        assert read_labels_by_name(dataset) == dict(zip(image_names, "abb", strict=True))


TOKENS = [*'\n\n\n,,,; \t"#{[:012é²', "001.png", "images/002", "label", "file", "split", "test", "is_val", "1.0", "-1"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS), max_size=30).map("".join), st.sampled_from([None, "label", "9"]))
def test_arbitrary_text_parses_or_raises_input_error(text, label_key):
    prepare_settings = PrepareSettings(dataset="folder", source="unused", label_key=label_key)
    resolver = ImagePathResolver(FLAT_IMAGES, {"images": "train"})
    with suppress(InputError):
        table = parse_label_table(text.encode(), "a.csv", "a.csv", resolver, prepare_settings)
        assert not table or {entry.image_name for entry in table.entries} <= set(FLAT_IMAGES)
    with suppress(InputError):
        assert all(isinstance(name, str) for name in parse_class_names(text.encode(), "a.csv").name_by_index.values())
