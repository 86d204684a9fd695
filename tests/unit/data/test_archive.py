"""Tests of reading image datasets from zip and tar archives."""

import io
import shutil
import tarfile
import zipfile

import pytest

from tests.fixtures.image_sources import encode_image, generate_pixels, make_image_names, write_files
from trainyard.data import archive
from trainyard.errors import InputError

IMAGE_FILES = {name: encode_image(generate_pixels(name)) for name in make_image_names("a b")}


def make_zip(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as zip_file:
        for name, content in files.items():
            zip_file.writestr(name, content)
    return buffer.getvalue()


def make_tar(files, link_target=None, link_type=tarfile.SYMTYPE):
    """Return a tar of `files`. With `link_target`, add a link named `a/link.png`."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar_file:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar_file.addfile(member, io.BytesIO(content))
        if link_target:
            member = tarfile.TarInfo("a/link.png")
            member.type = link_type
            member.linkname = link_target
            tar_file.addfile(member)
    return buffer.getvalue()


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_and_directory_produce_identical_output(run_prepare, tmp_path, archive_format):
    image_names = make_image_names("pets/train/cat pets/train/café pets/test/cat")
    source = write_files(tmp_path / "pets", dict.fromkeys(image_names) | {"__MACOSX/pets/._0.png": b"x"})
    archive_path = shutil.make_archive(tmp_path / "pets", archive_format, source)
    metadata = run_prepare("folder", archive_path, "from-archive").metadata
    assert (metadata.files, metadata.name) == (run_prepare("folder", source).metadata.files, "pets")


def test_nested_archives_are_unpacked_as_split_directories(run_prepare, tmp_path):
    for split in ("train", "test"):
        split_directory = write_files(tmp_path / split, make_image_names(f"{split}/a {split}/b"))
        shutil.make_archive(tmp_path / "download" / split, "zip", split_directory)
    dataset = run_prepare("folder", shutil.make_archive(tmp_path / "all", "zip", tmp_path / "download"))
    assert sorted(dataset.read_image_names("test")) == make_image_names("test/test/a test/test/b")


@pytest.mark.parametrize(
    ("content", "expected_count"),
    [
        (make_zip({name.replace("/", "\\"): content for name, content in IMAGE_FILES.items()}), 4),
        (make_tar(IMAGE_FILES, "../b/0.png"), 5),
        (make_tar(IMAGE_FILES, "b/0.png", tarfile.LNKTYPE), 5),
    ],
    ids=["backslashes", "symlink", "hard-link"],
)
def test_backslash_paths_and_internal_links_are_supported(run_prepare, tmp_path, content, expected_count):
    metadata = run_prepare("folder", write_files(tmp_path, {"download": content}) / "download").metadata
    assert (metadata.classes, sum(metadata.splits.values())) == (["a", "b"], expected_count)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_zip({"../a/1.png": b""}), "points outside"),
        (make_zip({"..\\a\\1.png": b""}), "points outside"),
        (make_tar({"/a/1.png": b""}), "points outside"),
        (make_tar(IMAGE_FILES, "/outside/1.png"), "link whose target is not a file in the archive"),
        (make_zip({"a/1.png": bytes(2**21)}), "unpacks to more than"),
        (make_zip({f"{index}.zip": make_zip({"1.png": bytes(2**19)}) for index in range(3)}), "unpacks to more than"),
        (make_zip(IMAGE_FILES, zipfile.ZIP_BZIP2), "extract the archive first"),
        (make_zip(IMAGE_FILES)[:-30], "not a valid"),
        (make_zip(IMAGE_FILES, zipfile.ZIP_STORED).replace(b"IDAT", b"IDAX"), "not a valid"),
        (make_tar(IMAGE_FILES)[:3072], "not a valid"),
        (make_tar(IMAGE_FILES).replace(b"b/1.png", b"b/2.png"), "not a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_is_rejected(run_prepare, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(archive, "_MIN_UNPACKED_LIMIT_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        run_prepare("folder", write_files(tmp_path, {"download": content}) / "download")
