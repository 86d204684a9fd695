"""Tests of reusing unchanged images from a previous prepare output."""

import json
import os
import random
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
import urllib3
from PIL import Image

from tests.fixtures.image_sources import encode_image, generate_pixels, make_image_names, write_files
from trainyard.data import ingestion, prepared_dataset
from trainyard.data.images.preprocess import load_picture
from trainyard.data.incremental import LATEST_OUTPUTS_FILE
from trainyard.data.preparation import prepare_dataset
from trainyard.data.prepared_dataset import IMAGE_METADATA_FILE, SPLITS
from trainyard.errors import InputError
from trainyard.runtime.progress import configure_logging
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path

IMAGE_NAMES = make_image_names("cat dog", 10)


@pytest.fixture
def decoded_images(monkeypatch):
    """Return a list that records the content of every image that prepare decodes."""
    contents = []
    read_image = ingestion.read_image

    def record_read_image(content, preprocessing):
        contents.append(content)
        return read_image(content, preprocessing)

    monkeypatch.setattr(ingestion, "read_image", record_read_image)
    return contents


def prepare_folder(source, out, **overrides):
    """Prepare `source`, and return the result fields that must be independent of reuse."""
    settings = PrepareSettings.parse({"dataset": "folder", "source": str(source), **overrides})
    result = prepare_dataset(parse_storage_path(str(out)), settings)
    return result.model_dump(exclude={"settings": {"reuse", "preferred_image_size"}, "versions": True})


def encode_bmp(key):
    """Encode a distinct image for each `key`. All results have the same file size."""
    return encode_image(generate_pixels(key), "BMP")


@pytest.mark.parametrize("image_size", [(), 4])
@pytest.mark.parametrize("use_cache_directory", [False, True])
def test_only_changed_bucket_objects_are_downloaded_and_decoded(
    bucket, tmp_path, monkeypatch, decoded_images, use_cache_directory, image_size
):
    requested_names = []
    urlopen = urllib3.PoolManager.urlopen

    def record_urlopen(pool, method, url, *arguments, **options):
        requested_names.extend(urlsplit(url).path.split("/images/")[1:])
        return urlopen(pool, method, url, *arguments, **options)

    def prepare_bucket(run_number):
        requested_names.clear()
        decoded_images.clear()
        if use_cache_directory:  # as in a pipeline, where each run has a new output directory
            return prepare_folder(source, f"{bucket}/{run_number}", reuse=f"{bucket}/cache", image_size=image_size)
        return prepare_folder(source, f"{bucket}/0", image_size=image_size)

    monkeypatch.setattr(urllib3.PoolManager, "urlopen", record_urlopen)
    source = parse_storage_path(f"{bucket}/images")
    names = [*IMAGE_NAMES, "dog/no-extension"]
    for name in names:
        (source / name).write(encode_bmp(name))
    prepare_bucket(1)
    assert sorted(requested_names) == sorted(names)

    changed_names = ["bird/1.png", "cat/0.png", "cat/new.png"]  # cat/0.png keeps its name and size
    for name in changed_names:
        (source / name).write(encode_bmp(f"updated {name}"))
    (source / "dog/3.png").delete()
    second_result = prepare_bucket(2)
    assert (sorted(requested_names), len(decoded_images)) == (changed_names, 3)
    assert prepare_bucket(3) == second_result
    assert not requested_names + decoded_images
    assert second_result == prepare_folder(source, tmp_path, image_size=image_size)


def generate_image_file(rng, image_types):
    """Encode a random image of one of `image_types`."""
    pixel_rng = np.random.default_rng(rng.getrandbits(32))
    shape = (rng.choice([4, 6, 6, 9]),) * 2
    gray = pixel_rng.integers(256, size=shape, dtype=np.uint8)
    match rng.choice(image_types):
        case "gray":
            return encode_image(gray)
        case "rgb":
            return encode_image(pixel_rng.integers(256, size=(*shape, 3), dtype=np.uint8), rng.choice(["PNG", "JPEG"]))
        case "16-bit":
            return encode_image(pixel_rng.integers(rng.choice([1000, 4000]), size=shape, dtype=np.uint16))
        case "translucent":
            return encode_image(np.dstack([np.full(shape, rng.choice([0, 255]), np.uint8), gray]))
        case "transparent":
            return encode_image(np.dstack([gray, 0 * gray]))
        case "truncated":
            return encode_image(gray)[:60]


@pytest.mark.parametrize("seed", range(8))
def test_incremental_result_equals_full_result_after_random_edits(tmp_path, monkeypatch, seed):
    """The edits change the dataset's image sizes, channels, pixel range and background, and its duplicates."""
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 300)
    rng = random.Random(seed)
    initial_files = {name: generate_image_file(rng, ["gray"]) for name in make_image_names("a b", 4)}
    source = write_files(tmp_path / "source", initial_files)
    base_settings = {"image_size": rng.choice([(), (), 5]), "channels": rng.choice([None, None, 1, 3])}
    for run_index in range(6):
        for name in rng.sample(make_image_names("a/more b/more", 3), 3):
            (source / name).unlink(missing_ok=True)
            if rng.random() < 0.7:
                content = generate_image_file(rng, ["rgb", "16-bit", "translucent", "transparent", "truncated"])
                write_files(source, {name: content})
        shutil.copy(source / f"a/{rng.randrange(4)}.png", source / "b/copy.png")
        background = rng.choice([None, None, "grey"])
        settings = base_settings | {"seed": run_index % 2, "background": background, "skip_unreadable": True}
        incremental_result = prepare_folder(source, tmp_path / "incremental", **settings)
        size = incremental_result["image_shape"][1:]  # a full run has no earlier size to keep
        full_result = prepare_folder(source, tmp_path / str(run_index), preferred_image_size=size, **settings)
        assert incremental_result == full_result


def test_automatic_size_is_kept_for_the_same_images_without_decoding_them_again(tmp_path, decoded_images, capsys):
    def add_images(directory, size, count):
        images = {name: Image.fromarray(generate_pixels((name, size))) for name in make_image_names("a b", count)}
        files = {f"{name}.{size}.png": encode_image(image.resize((size, size))) for name, image in images.items()}
        return write_files(tmp_path / directory, files)

    def prepare_size(source, out="out", **overrides):
        decoded_images.clear()
        return prepare_folder(source, tmp_path / out, **overrides)["image_shape"][1], len(decoded_images)

    configure_logging()
    assert prepare_size(add_images("source", 12, 2)) == (12, 4)
    assert prepare_size(source := add_images("source", 13, 3)) == (12, 6)
    assert prepare_size(source, "new") == (13, 10)
    assert prepare_size(source, "new", preferred_image_size=12) == (12, 10)
    assert prepare_size(source, "new", preferred_image_size=12, image_size=5) == (5, 10)
    assert "automatic image size" not in capsys.readouterr().err
    assert prepare_size(add_images("source", 40, 60)) == (40, 130)
    assert "the automatic image size changes from 12x12 to 40x40" in capsys.readouterr().err
    add_images("other", 41, 1)
    assert prepare_size(add_images("other", 42, 2)) == (42, 6)


def test_local_edit_is_detected_despite_same_size_and_mtime(tmp_path, decoded_images):
    source = write_files(tmp_path / "source", {name: encode_bmp(name) for name in IMAGE_NAMES})
    prepare_folder(source, tmp_path / "out")
    original_stat = (source / IMAGE_NAMES[0]).stat()
    write_files(source, {IMAGE_NAMES[0]: encode_bmp("other")})
    os.utime(source / IMAGE_NAMES[0], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    (source / IMAGE_NAMES[1]).rename(source / "dog/moved.png")
    decoded_images.clear()
    result = prepare_folder(source, tmp_path / "out")
    assert len(decoded_images) == 1
    assert result == prepare_folder(source, tmp_path / "full")


@pytest.mark.parametrize("overrides", [{"image_size": 3}, {"fit": "pad"}, {"channels": 1}])
def test_changed_image_settings_disable_reuse(tmp_path, decoded_images, overrides):
    source = write_files(tmp_path / "source", IMAGE_NAMES)
    prepare_folder(source, tmp_path / "out")
    prepare_folder(source, tmp_path / "out", **overrides)
    assert len(decoded_images) == 2 * len(IMAGE_NAMES)


def corrupt_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")


#: Each entry is a function that modifies the previous output, and the number of images that must then be decoded.
FAULTS = {
    "none": (lambda _: None, 0),
    "deleted-output": (shutil.rmtree, 20),
    "corrupt-result": (lambda out: corrupt_last_byte(out / "result.json"), 20),
    "newer-format": (lambda out: (out / "result.json").write_text('{"format": 99}'), 20),
    "corrupt-image-metadata": (lambda out: corrupt_last_byte(out / IMAGE_METADATA_FILE), 20),
    "missing-index": (lambda out: (out / "index-train.safetensors").unlink(), 20),
    "corrupt-data-file": (lambda out: corrupt_last_byte(out / "train-00001.safetensors"), 4),
    "missing-data-file": (lambda out: (out / "train-00000.safetensors").unlink(), 4),
}


@pytest.mark.parametrize("reuse_directory", ["previous", "cache"])
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_previous_output_falls_back_to_decoding(tmp_path, monkeypatch, decoded_images, fault, reuse_directory):
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 4 * 48)  # four images per file
    source = write_files(tmp_path / "source", IMAGE_NAMES)
    expected = prepare_folder(source, tmp_path / "previous", reuse=tmp_path / "cache")
    inject_fault, expected_decode_count = FAULTS[fault]
    inject_fault(tmp_path / "previous")
    decoded_images.clear()
    assert prepare_folder(source, tmp_path / "out", reuse=tmp_path / reuse_directory) == expected
    assert len(decoded_images) == expected_decode_count
    # An output directory becomes a cache directory only after the output is deleted.
    is_cache_directory = (tmp_path / "previous" / LATEST_OUTPUTS_FILE).exists()
    assert is_cache_directory == ((fault, reuse_directory) == ("deleted-output", "previous"))


def test_cache_directory_replaces_corrupt_record_and_falls_back_to_older_output(tmp_path, decoded_images):
    source = write_files(tmp_path / "source", IMAGE_NAMES)
    cache_directory = write_files(tmp_path / "cache", {LATEST_OUTPUTS_FILE: "{"})
    for out in "1234":
        prepare_folder(source, tmp_path / out, reuse=cache_directory)
    recorded_outputs = json.loads((cache_directory / LATEST_OUTPUTS_FILE).read_text())["outputs"]
    assert recorded_outputs == [str(tmp_path / out) for out in "432"]
    shutil.rmtree(tmp_path / "4")
    prepare_folder(source, tmp_path / "5", reuse=cache_directory)
    assert len(decoded_images) == len(IMAGE_NAMES)


def test_inaccessible_reuse_paths_are_ignored_and_http_urls_are_rejected(bucket, tmp_path):
    source = write_files(tmp_path / "source", IMAGE_NAMES)
    reuse_paths = [f"{bucket}-missing/cache", source / IMAGE_NAMES[0]]
    assert prepare_folder(source, f"{bucket}/out", reuse=reuse_paths) == prepare_folder(source, tmp_path / "full")
    with pytest.raises(InputError, match="reuse takes a path or a bucket"):
        prepare_folder(source, tmp_path / "out", reuse="http://127.0.0.1/data")


def test_fully_transparent_image_uses_selected_background(run_prepare, tmp_path):
    files = {
        name: encode_image(np.dstack([np.full((4, 4), 255, np.uint8), generate_pixels(name)[..., 0]]))
        for name in IMAGE_NAMES
    }
    files["cat/transparent.png"] = encode_image(Image.new("LA", (4, 4)))
    source = write_files(tmp_path / "source", files)
    dataset = run_prepare("folder", source)
    preprocessing = dataset.metadata.preprocessing.model_dump()
    assert preprocessing["background"] == 0  # the other images have a white foreground
    for split in SPLITS:
        for name, image in zip(dataset.read_image_names(split), dataset.load_splits(split)[0], strict=True):
            assert np.array_equal(image, load_picture(source / name, preprocessing))
