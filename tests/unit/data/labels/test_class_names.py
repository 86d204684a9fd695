"""Tests of class name files and of class index assignment."""

import pytest

from tests.fixtures.image_sources import make_image_names, read_assignments, write_files
from trainyard.data.labels.class_names import parse_class_names


@pytest.mark.parametrize(
    ("directories", "expected_classes"),  # None: the classes are the directories, in the same order
    [
        ("0 1 2 3 4 5 6 7 8 9 10 11", None),
        ("000 001 002", None),
        ("1 2 4", "0 1 2 3 4"),
        ("-1 1", None),
        ("0 1 2 3 4 5 6 7 8 9 10 blank", None),
        ("20 100 2019", None),
        ("class_2 class_10", None),
        ("9_ant 10_bee", None),
        ("A B a", None),
    ],
)
def test_numbered_class_directories_are_ordered_numerically(run_prepare, tmp_path, directories, expected_classes):
    dataset = run_prepare("folder", write_files(tmp_path / "source", make_image_names(directories)))
    assert dataset.metadata.classes == (expected_classes or directories).split()
    assert all(name.startswith(f"{label}/") for name, (_, label) in read_assignments(dataset).items())


def test_class_file_names_integer_labels_and_orders_named_labels(run_prepare, tmp_path):
    files = dict.fromkeys(make_image_names("0 1")) | {"classes.csv": "id,class_name\n0,wasp\n1,bee\n"}
    integer_source = write_files(tmp_path / "integers", files)
    assert read_assignments(run_prepare("folder", integer_source))["1/0.png"][1] == "bee"
    named_source = write_files(tmp_path / "names", make_image_names("bee wasp"))
    dataset = run_prepare("folder", named_source, classes=str(integer_source / "classes.csv"))
    assert dataset.metadata.classes == ["wasp", "bee"]


@pytest.mark.parametrize(
    "content",
    [
        "sea rose\ncafé\n".encode("utf-16"),
        "sea rose\r\ncafé\r\n".encode("cp1252"),
        "sea rose\rcafe\u0301",
        "sea rose, café",
        "# flowers\nname\nsea rose\ncafé",
        "0 sea rose\n1 café",
        "1. sea rose\n2. café",
        "café 1\nsea rose 0",
        "1\tcafé\n0\tsea rose",
        '"id";"name"\n"0";"sea rose"\n"1";"café"',
        "name,label\nsea rose,0\ncafé,1",
        '["sea rose", "café"]',
        '{"café": 1, "sea rose": 0}',
        '{"id2label": {"1": "café", "0": "sea rose"}}',
        '{"0": ["n01", "sea rose"], "1": ["n02", "café"]}',
        "{0: 'sea rose',\n 1: 'café'}",
        'item {\n id: 2\n name: \'café\'\n}\nitem { name: "/m/1" id: 1 display_name: "sea rose" }',
    ],
)
def test_class_file_formats_produce_the_same_names(content):
    class_names = parse_class_names(content.encode() if isinstance(content, str) else content, "classes.txt")
    assert list(class_names.name_by_index.values()) == ["sea rose", "café"]


@pytest.mark.parametrize("names", [["1 euro", "2 euro"], ["route 66", "route 9"], ["tench, Tinca tinca", "hen"]])
def test_numbers_and_commas_within_class_names_are_preserved(names):
    assert list(parse_class_names("\n".join(names).encode(), "classes.txt").name_by_index.values()) == names
