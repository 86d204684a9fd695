"""Directory markers are not files, and `//` is part of a key."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.fakes.s3 import run_fake_s3
from tests.fixtures.artifacts import read_all_files, read_result_files, write_sample_artifact
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path
from trainyard.storage.s3.client import get_client

SEGMENTS = st.lists(st.sampled_from(["", "a", "b c", "é"]), max_size=4)


@pytest.fixture
def objects(monkeypatch):
    """The contents of s3://bucket, by key."""
    objects = {}
    with run_fake_s3(objects) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield objects


def create_images(key_template):
    """Return 20 PNG files by key. `key_template` is formatted with the class name and the image index."""
    images = {}
    for class_index, class_name in enumerate(["cat", "dog"]):
        for image_index in range(10):
            stream = io.BytesIO()
            Image.fromarray(np.full((8, 8, 3), 100 * class_index + image_index, np.uint8)).save(stream, "PNG")
            images[key_template.format(class_name, image_index)] = stream.getvalue()
    return images


def prepare_images(cli, source, output_directory):
    """Return the classes and the number of images."""
    result = cli("prepare", dataset="folder", source=source, validation=0, test=0.3, out=output_directory)
    return list(result.classes), sum(result.splits.values())


def test_directory_markers_are_not_files(objects):
    objects |= dict.fromkeys(["root", "root/", "root/a", "root/a-b", "root/b/", "root/b_$folder$", "root/empty"], b"")
    objects |= {"root/a/file": b"1", "root/c": b"2", "root/c/file": b"3"}
    root = parse_storage_path("s3://bucket/root")
    assert list(root.list_files()) == ["a-b", "a/file", "c", "c/file", "empty"]
    assert not root.exists()
    assert not (root / "a").exists()
    assert (root / "c").exists()
    assert (root / "empty").exists()


def test_marker_of_an_empty_directory_is_not_a_file(bucket):
    marker = parse_storage_path(bucket) / "run"

    def write_marker(sdk):
        sdk.put_object(marker.bucket, marker.key, io.BytesIO(), 0, content_type="application/x-directory")

    get_client().run(write_marker, "write", bucket)
    assert not marker.exists()


@pytest.mark.parametrize("suffix", ["", "/", "_$folder$"])
def test_prepare_ignores_directory_markers(cli, objects, suffix):
    objects |= create_images("images/{}/{}.png")
    objects |= {f"{directory}{suffix}": b"" for directory in ("images", "images/cat", "images/dog")}
    assert prepare_images(cli, "s3://bucket/images", "s3://bucket/data") == (["cat", "dog"], 20)


@pytest.mark.parametrize(
    ("key_template", "source"),
    [
        ("a//images/{}/{}.png", "s3://bucket/a//images"),
        ("/images/{}/{}.png", "s3://bucket//images"),
        ("images//{}/{}.png", "s3://bucket/images"),
        ("images/{}//{}.png", "s3://bucket/images"),
        ("/{}/{}.png", "s3://bucket"),
    ],
)
def test_prepare_reads_keys_with_double_slashes(cli, objects, tmp_path, key_template, source):
    objects |= create_images(key_template) | ({"a/images/fox/0.png": b"other"} if "a//" in source else {})
    assert prepare_images(cli, source, tmp_path) == (["cat", "dog"], 20)


def test_label_table_distinguishes_keys_by_a_double_slash(cli, objects, tmp_path):
    rows = ["file,label"]
    for key, content in create_images("{}/{}.png").items():
        class_name, file_name = key.split("/")
        name = f"images/{file_name}" if class_name == "cat" else f"images//{file_name}"
        objects[f"source/{name}"] = content
        rows.append(f"{name},{class_name}")
    objects["source/labels.csv"] = "\n".join(rows).encode()
    assert prepare_images(cli, "s3://bucket/source", tmp_path) == (["cat", "dog"], 20)


@given(SEGMENTS, SEGMENTS)
def test_key_is_preserved_by_parse_join_and_parent(first_segments, second_segments):
    directory, name = "/".join([*first_segments, "directory"]), "/".join([*second_segments, "file"])
    path = parse_storage_path(f"s3://bucket/{directory}/") / name
    assert path.key == parse_storage_path(str(path)).key == (path.parent / "file").key == f"{directory}/{name}"


def test_output_preserves_a_double_slash(objects):
    output_directory = parse_storage_path("s3://bucket/a//b")
    for content in (b"first", b"second"):
        write_sample_artifact(output_directory, {"file": content})
    assert read_result_files(output_directory) == {"file": b"second"}
    assert all(key.startswith("a//b/") for key in objects)


def test_output_with_a_double_slash_is_rejected_if_the_collapsed_path_holds_an_output(objects):
    write_sample_artifact(parse_storage_path("s3://bucket/a/b"), {"file": b"first"})
    with pytest.raises(InputError, match="s3://bucket/a/b holds an output; remove the extra slash"):
        write_sample_artifact(parse_storage_path("s3://bucket/a//b"), {"file": b"second"})


@pytest.mark.parametrize("store", ["minio", "seaweedfs"])
def test_output_with_a_double_slash_is_rejected_by_a_store_that_does_not_preserve_it(request, monkeypatch, store):
    bucket = request.getfixturevalue(store).create_bucket(monkeypatch)
    parse_storage_path(f"{bucket}/a/b/file").write(b"user data")
    for key in ("a//b", "/a/b"):
        with pytest.raises(InputError, match=r"// in a key|check it for //"):
            write_sample_artifact(parse_storage_path(f"{bucket}/{key}"), {"file": b"content"})
    assert read_all_files(parse_storage_path(bucket)) == {"a/b/file": b"user data"}
