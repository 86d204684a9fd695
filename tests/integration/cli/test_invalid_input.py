"""Each kind of invalid input is passed to the real command, in a process with limited memory and CPU time."""

import gzip
import io
import json
import pickle
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest
import torch
from PIL import Image

from tests.fixtures import cifar
from tests.fixtures.commands import REPOSITORY_ROOT, build_arguments
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.storage.documents import FORMAT_VERSION

RESOURCE_LIMIT_COMMAND = ["prlimit", f"--data={2**30}", "--cpu=20"]
BOMB_SIZE_MIB = 1200  # Exceeds the memory limit.
CIFAR_FILES = cifar.make_binary_files()
CIFAR_FROG_LABEL = 6
STATE_DICT_FLAGS = {"network": "mlp", "mean": 0, "std": 1}
NEWER_FORMAT = FORMAT_VERSION + 1


class InputWriter:
    """Each `write_*` method writes one input, and returns the arguments of a command that reads the input."""

    def __init__(self, input_path, data_directory, run_directory):
        self._input_path = input_path
        self._data_directory = data_directory
        self._run_directory = run_directory

    def write_cifar_archive(self, content):
        return build_arguments("prepare", source=self._write_file(content))

    def write_cifar_directory(self, files):
        return build_arguments("prepare", source=cifar.write_directory(self._input_path, files))

    def write_image_directory(self, **dog_files_by_extension):
        """Write two valid classes, and a class `dog` that has only the specified files."""
        for class_name in ("cat", "dog", "fox"):
            (self._input_path / class_name).mkdir(parents=True)
        for file_name in ("cat/1.png", "cat/2.png", "fox/1.png", "fox/2.png"):
            Image.new("RGB", (8, 8)).save(self._input_path / file_name)
        for extension, content in dog_files_by_extension.items():
            (self._input_path / f"dog/1.{extension}").write_bytes(content)
        return build_arguments("prepare", dataset="folder", source=self._input_path)

    def write_tfrecord(self, content):
        return build_arguments("prepare", dataset="tfrecord", source=self._write_file(content))

    def write_recipe(self, text):
        return build_arguments("train", data=self._data_directory, recipe=self._write_file(text.encode()))

    def write_pipeline(self, text):
        return build_arguments("run", self._write_file(text.encode()))

    def write_state_dict(self, content):
        return build_arguments("evaluate", data=self._data_directory, run=self._write_file(content), **STATE_DICT_FLAGS)

    def write_checkpoint(self, transform):
        """Write a copy of a valid checkpoint, with `transform` applied to its bytes."""
        content = (self._run_directory / CHECKPOINT_FILES.format_name(40)).read_bytes()
        return build_arguments("evaluate", data=self._data_directory, run=self._write_file(transform(content)))

    def write_prepared_data(self, file_name, transform):
        """Write a copy of valid prepared data, with `transform` applied to the bytes of `file_name`."""
        path = shutil.copytree(self._data_directory, self._input_path) / file_name
        path.write_bytes(transform(path.read_bytes()))
        return build_arguments("evaluate", data=self._input_path, run=self._run_directory)

    def write_prepare_result(self, **fields):
        """Write a copy of valid prepared data, with `fields` replaced in its result.json."""
        return self.write_prepared_data(
            "result.json", lambda content: json.dumps(json.loads(content) | fields).encode()
        )

    def _write_file(self, content):
        self._input_path.write_bytes(content)
        return self._input_path


def serialize_with_torch(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def truncate_content(content):
    return content[:-9]


def increment_checkpoint_format(content):
    return content.replace(rb"\"format\":%d" % FORMAT_VERSION, rb"\"format\":%d" % NEWER_FORMAT)


def build_cifar_files_without_frogs():
    labels = (index % 10 for index in range(300))
    records = (bytes([label, *bytes(3072)]) for label in labels if label != CIFAR_FROG_LABEL)
    return CIFAR_FILES | {"data_batch_1.bin": b"".join(records)}


def build_gzip_bomb(prefix=b""):
    return gzip.compress(prefix) + gzip.compress(bytes(2**20)) * BOMB_SIZE_MIB


def build_tar_bomb():
    header = tarfile.TarInfo("data_batch_1.bin")
    header.size = BOMB_SIZE_MIB * 2**20
    return build_gzip_bomb(header.tobuf())


def build_png_bomb():
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(bytes(2**20)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def build_zip_bomb():
    valid_archive = zipfile.ZipFile(io.BytesIO(serialize_with_torch({"weight": torch.zeros(1)})))
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in valid_archive.namelist():
            archive.writestr(name, bytes(2**26) if name.endswith("data.pkl") else valid_archive.read(name))
    return stream.getvalue()


def build_yaml_alias_bomb():
    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 10)}]" for level in range(12)]
    return "\n".join(["a0: &a0 x", *levels, "root: {dag: *a12}"])


#: Maps a test id to the pattern of the expected error, and to a function that writes the input with an `InputWriter`.
CASES = {
    "truncated_cifar_batch": (
        "is truncated",
        lambda writer: writer.write_cifar_directory(CIFAR_FILES | {"test_batch.bin": b"\0" * 3000}),
    ),
    "truncated_archive": (
        "not a valid",
        lambda writer: writer.write_cifar_archive(cifar.make_archive(CIFAR_FILES)[:-999]),
    ),
    "truncated_image": (
        "dog/1.jpg is .*corrupt",
        lambda writer: writer.write_image_directory(jpg=b"\xff\xd8\xff\xe0"),
    ),
    "truncated_tfrecord": (
        "is truncated",
        lambda writer: writer.write_tfrecord(b"\1\2\3"),
    ),
    "truncated_shard": (
        "is corrupt",
        lambda writer: writer.write_prepared_data("test-00000.safetensors", truncate_content),
    ),
    "truncated_checkpoint": (
        "is corrupt",
        lambda writer: writer.write_checkpoint(truncate_content),
    ),
    "cifar100_records_in_cifar10_file": (
        "not CIFAR-10",
        lambda writer: writer.write_cifar_directory(CIFAR_FILES | {"test_batch.bin": bytes(3074 * 10)}),
    ),
    "text_with_image_extension": (
        "none of the formats",
        lambda writer: writer.write_image_directory(png=b"<html>"),
    ),
    "label_out_of_range": (
        "has label 200",
        lambda writer: writer.write_cifar_directory(CIFAR_FILES | {"test_batch.bin": b"\xc8" * 3073}),
    ),
    "empty_class_directory": (
        "the class 'dog' is empty",
        lambda writer: writer.write_image_directory(),
    ),
    "class_directory_without_images": (
        "the class 'dog' is empty",
        lambda writer: writer.write_image_directory(txt=b"to do"),
    ),
    "class_without_records": (
        "the class '.*' is empty",
        lambda writer: writer.write_cifar_directory(build_cifar_files_without_frogs()),
    ),
    "path_traversal_in_archive": (
        "points outside",
        lambda writer: writer.write_cifar_archive(cifar.make_archive({"../test_batch.bin": b""})),
    ),
    "absolute_path_in_archive": (
        "points outside",
        lambda writer: writer.write_cifar_archive(cifar.make_archive({"/test_batch.bin": b""})),
    ),
    "symlink_in_archive": (
        "link or special file",
        lambda writer: writer.write_cifar_archive(cifar.make_archive(CIFAR_FILES, cifar.make_symlink_member())),
    ),
    "code_in_pickled_cifar_batch": (
        "references posix.getcwd",
        lambda writer: writer.write_cifar_directory(
            cifar.make_python_files() | {"test_batch": pickle.dumps(cifar.CodeExecutingPickle())}
        ),
    ),
    "code_in_pickled_state_dict": (
        "needs code to load",
        lambda writer: writer.write_state_dict(serialize_with_torch({"weight": cifar.CodeExecutingPickle()})),
    ),
    "decompression_bomb_in_archive": (
        "unpacks to more than",
        lambda writer: writer.write_cifar_archive(build_tar_bomb()),
    ),
    "decompression_bomb_in_tfrecord": (
        "unpacks to more than",
        lambda writer: writer.write_tfrecord(build_gzip_bomb()),
    ),
    "decompression_bomb_in_image": (
        "limit of 80,000,000 pixels",
        lambda writer: writer.write_image_directory(png=build_png_bomb()),
    ),
    "decompression_bomb_in_state_dict": (
        "unpacks to more than",
        lambda writer: writer.write_state_dict(build_zip_bomb()),
    ),
    "deeply_nested_recipe": (
        "nested deeper",
        lambda writer: writer.write_recipe("[" * 100_000),
    ),
    "alias_bomb_in_recipe": (
        "expands past",
        lambda writer: writer.write_recipe(build_yaml_alias_bomb()),
    ),
    "deeply_nested_pipeline": (
        "nested deeper",
        lambda writer: writer.write_pipeline("- " * 100_000),
    ),
    "alias_bomb_in_pipeline": (
        "has YAML aliases",
        lambda writer: writer.write_pipeline(build_yaml_alias_bomb()),
    ),
    "deeply_nested_result": (
        "is corrupt",
        lambda writer: writer.write_prepared_data("result.json", lambda _: b'{"a":' * 100_000),
    ),
    "state_dict_of_other_architecture": (
        "do not fit",
        lambda writer: writer.write_state_dict(serialize_with_torch({"weight": torch.zeros(1)})),
    ),
    "image_shape_mismatch": (
        "takes images of shape",
        lambda writer: writer.write_prepare_result(image_shape=[1, 28, 28]),
    ),
    "class_count_mismatch": (
        "gives 3 scores per image, but the data has 10",
        lambda writer: writer.write_recipe(
            "{model: {name: 'tests.fixtures.networks:build_tiny_cnn', num_classes: 3}, steps: 1}"
        ),
    ),
    "data_of_newer_format": (
        f"has format {NEWER_FORMAT}.*upgrade",
        lambda writer: writer.write_prepare_result(format=NEWER_FORMAT),
    ),
    "checkpoint_of_newer_format": (
        f"has format {NEWER_FORMAT}.*upgrade",
        lambda writer: writer.write_checkpoint(increment_checkpoint_format),
    ),
}


@pytest.mark.parametrize(("error_pattern", "write_input"), CASES.values(), ids=CASES)
def test_invalid_input_exits_2_with_one_error_line_and_no_output(
    error_pattern, write_input, sample_data, sample_run, tmp_path
):
    arguments = write_input(InputWriter(tmp_path / "input", sample_data, sample_run))
    command = [*RESOURCE_LIMIT_COMMAND, sys.executable, "-m", "trainyard", *arguments, f"--out={tmp_path}/out"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout) == (2, ""), process.stderr
    assert re.fullmatch(rf"(.*synthetic data\n)?\[trainyard] error: .*{error_pattern}.*\n", process.stderr)
    assert not (tmp_path / "out").exists()
