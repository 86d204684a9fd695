"""Read CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton, 2009) in the binary or the Python format.

The Python format consists of pickles, which are loaded with a restricted unpickler that cannot execute code.
"""

import hashlib
import io
import logging
import math
import pickle
import pickletools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from trainyard.data.archive import compute_unpacked_limit, iter_chunks, iter_members
from trainyard.data.labels.class_names import parse_class_names
from trainyard.data.source import ExampleSet, IndexArray, PixelArray, SourceDataset, make_index_namer
from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.uri import RedactedUri

log = logging.getLogger(__name__)

_OFFICIAL_BASE_URL = "https://www.cs.toronto.edu/~kriz/"
_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = math.prod(_IMAGE_SHAPE)
_MAX_UNPACKED_BYTES = 4 * 2**30  # an archive's batches are read into memory
#: A subset with a lower average number of images per class may randomly omit a class, so empty classes are allowed.
_SMALL_SUBSET_IMAGES_PER_CLASS = 10
_MEMO_OPCODES = {"PUT", "BINPUT", "LONG_BINPUT"}


@dataclass(frozen=True)
class _CifarVariant:
    name: str
    archive_digests: dict[str, str]  # the SHA-256 of each official archive, by file name
    file_pattern: str  # has one named group for each file role
    label_bytes: int  # the length of a binary record's label prefix, whose last byte is the label
    label_key: str
    default_classes: list[str]

    def get_file_role(self, path: str | PurePosixPath) -> str | None:
        """Return `train`, `test` or `names`, or `None` if the file does not belong to this variant."""
        match = re.fullmatch(self.file_pattern, PurePosixPath(path).name)
        return match.lastgroup if match else None


_CIFAR10 = _CifarVariant(
    name="CIFAR-10",
    archive_digests={
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        "cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    },
    file_pattern=(
        r"(?P<train>data_batch_\d+(?:\.bin)?)|(?P<test>test_batch(?:\.bin)?)|(?P<names>batches\.meta(?:\.txt)?)"
    ),
    label_bytes=1,
    label_key="label",
    default_classes=["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
)
_CIFAR100 = _CifarVariant(
    name="CIFAR-100",
    archive_digests={
        "cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        "cifar-100-python.tar.gz": "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    },
    file_pattern=r"(?P<train>train(?:\.bin)?)|(?P<test>test(?:\.bin)?)|(?P<names>meta|fine_label_names\.txt)",
    label_bytes=2,
    label_key="fine_label",
    default_classes=[f"class {index}" for index in range(100)],
)


def read_cifar10(settings: PrepareSettings) -> SourceDataset:
    """Read CIFAR-10 from the first usable entry of `settings.source`, or else download the official archive."""
    return _read_with_fallback(_CIFAR10, settings)


def read_cifar100(settings: PrepareSettings) -> SourceDataset:
    """Read CIFAR-100 with its fine labels. Sources are resolved as in `read_cifar10`."""
    return _read_with_fallback(_CIFAR100, settings)


def _read_with_fallback(variant: _CifarVariant, settings: PrepareSettings) -> SourceDataset:
    sources = settings.source or [RedactedUri.parse(_OFFICIAL_BASE_URL + name) for name in variant.archive_digests]
    for source in sources[:-1]:
        try:
            return _read_source(variant, source, settings.sha256)
        except TrainyardError as error:
            log.warning("%s; trying the next source", error)
    return _read_source(variant, sources[-1], settings.sha256)


def _read_source(variant: _CifarVariant, source: RedactedUri, sha256: str | None) -> SourceDataset:
    """Read a URL, an archive, a directory of batches, or a directory that contains an official archive."""
    origin = str(source)
    if source.is_http:
        from trainyard.data.readers.download import download_file

        if source.get_unredacted().endswith("/"):
            source = RedactedUri.parse(source.get_unredacted() + next(iter(variant.archive_digests)))
        digests = [sha256] if sha256 else variant.archive_digests.values()
        return _read_archive(variant, download_file(source, digests), origin)
    path = parse_storage_path(source)
    if not path.exists():
        file_names = list(path.list_files())
        if dataset_files := _select_dataset_files(variant, file_names, origin):
            if sha256:
                raise InputError(f"sha256 applies only to an archive, but {origin} is a directory")
            return _parse_files(variant, {name: (path / name).read() for name in dataset_files}, origin)
        path = _find_official_archive(variant, path, file_names)
    file = path.open()
    if sha256 and (digest := hashlib.file_digest(file, "sha256").hexdigest()) != sha256:  # type: ignore[call-overload]
        raise InputError(f"{path} has SHA-256 {digest}, expected {sha256}")
    return _read_archive(variant, file, str(path))


def _find_official_archive(variant: _CifarVariant, directory: StoragePath, file_names: list[str]) -> StoragePath:
    for name in variant.archive_digests:
        if name in file_names:
            return directory / name
    if not file_names:
        raise InputError(f"the source {directory} does not exist, or is empty")
    raise InputError(
        f"{directory} contains neither {variant.name} batches nor {' or '.join(variant.archive_digests)}; "
        "for a custom dataset, set dataset to folder or tfrecord"
    )


def _read_archive(variant: _CifarVariant, file: BinaryIO, origin: str) -> SourceDataset:
    contents = {}
    with file:
        for member in iter_members(file, min(_MAX_UNPACKED_BYTES, compute_unpacked_limit(file)), origin):
            if member.link_target:
                raise InputError(f"{origin} has a link or special file: {member.name!r}")
            if member.content and variant.get_file_role(member.name):
                contents[member.name] = b"".join(iter_chunks(member.content, origin))
    dataset_files = _select_dataset_files(variant, contents, origin)
    return _parse_files(variant, {name: contents[name] for name in dataset_files}, origin)


def _select_dataset_files(variant: _CifarVariant, file_names: Iterable[str], origin: str) -> list[str]:
    """Return the variant's files in batch order. Raise `InputError` if they span several directories or formats."""
    paths = [path for path in map(PurePosixPath, file_names) if variant.get_file_role(path)]
    copies = {(path.parent, path.suffix == ".bin") for path in paths if variant.get_file_role(path) != "names"}
    if len(copies) > 1:
        choices = sorted(f"{directory}/ ({'binary' if is_binary else 'python'})" for directory, is_binary in copies)
        raise InputError(
            f"{origin} contains several copies of {variant.name}; set source to one of {', '.join(choices)}"
        )
    selected_names = [str(path) for directory, _ in copies for path in paths if path.parent == directory]
    return sorted(selected_names, key=lambda name: (len(name), name))


def _parse_files(variant: _CifarVariant, contents: dict[str, bytes], origin: str) -> SourceDataset:
    classes = variant.default_classes
    batches_by_split: dict[str | None, list[tuple[PixelArray, IndexArray]]] = {"train": [], "test": []}
    for name, content in contents.items():
        role = variant.get_file_role(name)
        if role == "names":
            classes = _parse_names_file(variant, content, f"{origin}/{name}")
        else:
            batches_by_split[role].append(_parse_batch(variant, content, f"{origin}/{name}"))
    for split, batches in batches_by_split.items():
        if not sum(len(labels) for _, labels in batches):
            raise InputError(f"{origin} has no {variant.name} {split} records")
    batch_numbers = [
        int(number) for name in contents for number in re.findall(r"data_batch_(\d+)", PurePosixPath(name).name)
    ]
    if missing_numbers := set(range(1, len(batch_numbers) + 1)) - set(batch_numbers):
        raise InputError(f"{origin} is missing data_batch_{min(missing_numbers)}")
    train = _build_examples("train", batches_by_split["train"])
    test = _build_examples("test", batches_by_split["test"])
    is_small_subset = len(train) < _SMALL_SUBSET_IMAGES_PER_CLASS * len(classes)
    return SourceDataset(classes, train, test, allow_empty_classes=is_small_subset)


def _parse_names_file(variant: _CifarVariant, content: bytes, origin: str) -> list[str]:
    if not origin.endswith(".txt"):
        raw_names = unpickle_batch(content, origin).get(f"{variant.label_key}_names")
        if not isinstance(raw_names, list) or not all(isinstance(name, bytes | str) for name in raw_names):
            raise InputError(f"{origin} has no list of {variant.label_key}_names")
        content = b"\n".join(name if isinstance(name, bytes) else name.encode(errors="replace") for name in raw_names)
    names = list(parse_class_names(content, origin).name_by_index.values())
    if len(names) != len(variant.default_classes):
        raise InputError(f"{origin} lists {len(names)} classes, but {variant.name} has {len(variant.default_classes)}")
    return names


def _parse_batch(variant: _CifarVariant, content: bytes, origin: str) -> tuple[PixelArray, IndexArray]:
    """Return the `(N, 3072)` pixels and the labels of one batch file."""
    if origin.endswith(".bin"):
        record_size = variant.label_bytes + _IMAGE_BYTES
        if len(content) % record_size:
            raise InputError(
                f"{origin} is truncated or not {variant.name}: {len(content):,} bytes is not a multiple of the "
                f"record size {record_size}"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
        pixels = records[:, variant.label_bytes :]
        labels = records[:, variant.label_bytes - 1]
    else:
        pixels, labels = _parse_python_batch(variant, content, origin)
    max_label = len(variant.default_classes) - 1
    if len(invalid_rows := np.flatnonzero((labels < 0) | (labels > max_label))):
        row = invalid_rows[0]
        raise InputError(f"{origin}: record {row} has label {labels[row]}, outside 0 to {max_label}")
    return pixels, labels.astype(np.int64)


def _parse_python_batch(variant: _CifarVariant, content: bytes, origin: str) -> tuple[np.ndarray, np.ndarray]:
    batch = unpickle_batch(content, origin)
    pixels = batch.get("data")
    labels = batch.get(f"{variant.label_key}s")
    if isinstance(labels, list) and all(type(label) is int and abs(label) < 2**63 for label in labels):
        labels = np.array(labels, np.int64)
    if not (isinstance(pixels, np.ndarray) and isinstance(labels, np.ndarray) and labels.ndim == 1):
        raise InputError(f"{origin} is not a {variant.name} batch: expected arrays `data` and `{variant.label_key}s`")
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _IMAGE_BYTES):
        raise InputError(f"{origin} has {len(labels)} labels, but {pixels.dtype} data of shape {pixels.shape}")
    return pixels, labels


def _build_examples(split: str, batches: list[tuple[PixelArray, IndexArray]]) -> ExampleSet:
    batch_starts = np.cumsum([0, *(len(labels) for _, labels in batches)])

    def read_images(rows: IndexArray) -> PixelArray:
        # Gather from each batch, because concatenating the batches would copy the whole dataset.
        images = np.empty((len(rows), _IMAGE_BYTES), np.uint8)
        for start, (pixels, _) in zip(batch_starts, batches, strict=False):
            is_in_batch = (start <= rows) & (rows < start + len(pixels))
            images[is_in_batch] = pixels[rows[is_in_batch] - start]
        return images.reshape(-1, *_IMAGE_SHAPE)

    return ExampleSet(np.concatenate([labels for _, labels in batches]), read_images, make_index_namer(split))


def unpickle_batch(content: bytes, origin: object) -> dict[str, Any]:
    """Load a pickled dictionary of built-in values and integer arrays. Raise `InputError` for any other content."""
    try:
        # The unpickler allocates memory for any declared length or memo index. `genops` validates the lengths.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name in _MEMO_OPCODES and (argument or 0) > len(content):
                raise pickle.UnpicklingError("a memo index is out of range")
        batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
        return {
            _decode_string(key): value.array if isinstance(value, _ArrayProxy) else value
            for key, value in batch.items()
        }
    except Exception as error:  # a corrupt pickle can raise any exception
        raise InputError(f"{origin} is not a CIFAR python batch: {error}") from None


class _DtypeProxy:
    """Replaces `numpy.dtype`, because NumPy's unpickling trusts declared sizes and flags and builds object arrays."""

    def __init__(self, type_code: bytes | str, *_flags: object) -> None:
        self.type_code = _decode_string(type_code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = _decode_string(state[1])
        self.type_code = byte_order + self.type_code


class _ArrayProxy:
    """Replaces `numpy.ndarray` and `_reconstruct`, and accepts only integer arrays."""

    array: np.ndarray

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype_proxy, is_fortran_order, content = state
        dtype = np.dtype(dtype_proxy.type_code)
        if dtype.kind not in "iu" or math.prod(shape) * dtype.itemsize != len(content):
            raise ValueError("an array has a non-integer dtype or is truncated")
        self.array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran_order else "C")


_ALLOWED_GLOBALS = {
    "numpy.core.multiarray._reconstruct": _ArrayProxy,
    "numpy._core.multiarray._reconstruct": _ArrayProxy,  # the module path in NumPy 2
    "numpy.ndarray": _ArrayProxy,
    "numpy.dtype": _DtypeProxy,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles `bytes` this way in protocol 2
            return lambda text, _encoding: str.encode(text, "latin-1")
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the pickle references {module}.{name}, but only NumPy arrays are allowed")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]


def _decode_string(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
