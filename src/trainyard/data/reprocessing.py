"""Preprocess the test split of a prepared dataset again, for a model that expects another `Preprocessing`."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trainyard.data.file_tree import FileTree, normalize_unicode
from trainyard.data.images.decoding import read_image, translate_decode_errors
from trainyard.data.images.preprocess import preprocess_image
from trainyard.data.preparation import write_splits
from trainyard.data.prepared_dataset import FILE_PATTERNS, SPLITS, PreparedDataset
from trainyard.data.readers import image_folder, parquet, smallnorb, tfrecord
from trainyard.data.source import ExampleSet, IndexArray, PixelArray, compute_digest64
from trainyard.data.spool import Spool, SpoolSlice
from trainyard.errors import InputError
from trainyard.schemas.results.prepare import PrepareResult, Preprocessing
from trainyard.schemas.settings.prepare import CUSTOM_DATASETS, PrepareSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import ArtifactWriter

_THREAD_COUNT = 8


def prepare_test_split(data: StoragePath, preprocessing: Preprocessing, output_directory: StoragePath) -> None:
    """Write a prepared dataset that has only the test split of `data`, decoded from the source with `preprocessing`.

    The classes, and the order, names, labels and source digests of the test images, are those of `data`.

    Raises:
        InputError: The source no longer has one of the test images, or the image has changed.
    """
    dataset = PreparedDataset(data)
    metadata = dataset.metadata
    if not metadata.splits["test"]:
        raise InputError(f"{data} has no test images")
    names = dataset.read_image_names("test")
    digests = dataset.read_digests("test")
    fetch_image = _open_test_images(dataset, names)
    fields = preprocessing.model_dump()
    spool = Spool()

    def decode_row(row: int) -> SpoolSlice:
        content = fetch_image(row)
        source_digest = digests.item(row, 0)
        with translate_decode_errors(f"the test image {names[row]}"):
            decoded = read_image(content, fields)
            pixels = preprocess_image(decoded.image, fields).tobytes()
            is_same = source_digest == decoded.source_digest or source_digest in _compute_digests(content, metadata)
        if not is_same:
            raise InputError(f"the test image {names[row]} has changed since {data} was prepared")
        digests[row, 1] = compute_digest64(pixels)
        return spool.append([pixels])

    with warnings.catch_warnings(), ThreadPoolExecutor(_THREAD_COUNT) as executor:
        warnings.filterwarnings("ignore", module="PIL")
        spooled_images = list(executor.map(decode_row, range(len(names))))

    def read_images(rows: IndexArray) -> PixelArray:
        pixels = np.frombuffer(b"".join(spooled_images[row].read() for row in rows.tolist()), np.uint8)
        return pixels.reshape(-1, preprocessing.channels, preprocessing.height, preprocessing.width)

    test = ExampleSet(dataset.read_labels("test"), read_images, lambda rows: [names[row] for row in rows], digests)
    splits = dict.fromkeys(SPLITS, test.select_rows(np.arange(0))) | {"test": test}
    with ArtifactWriter(output_directory, "prepare", FILE_PATTERNS) as writer:
        split_fields = write_splits(writer, splits, len(metadata.classes))
        writer.commit(metadata.model_copy(update=split_fields | {"preprocessing": preprocessing}))


def _compute_digests(content: bytes | np.ndarray, metadata: PrepareResult) -> tuple[int, int]:
    """Return the source digest and stored digest that `content` has in the dataset of `metadata`.

    A built-in dataset records the stored digest as its source digest.
    """
    fields = metadata.preprocessing.model_dump()
    decoded = read_image(content, fields)
    return decoded.source_digest, compute_digest64(preprocess_image(decoded.image, fields).tobytes())


def _open_test_images(dataset: PreparedDataset, names: list[str]) -> Callable[[int], bytes | np.ndarray]:
    """Return a function that fetches the encoded image or HWC array at a row of the test split."""
    metadata = dataset.metadata
    if metadata.dataset not in (*CUSTOM_DATASETS, "smallnorb"):  # the images are stored unchanged
        images, _ = dataset.load_splits("test")
        return lambda row: images[row].transpose(1, 2, 0)
    if metadata.format < 2:
        raise InputError(f"the dataset {metadata.name} does not record the names of its images; run prepare again")

    settings = PrepareSettings.parse(metadata.settings | metadata.absolute_paths)
    if metadata.dataset == "folder":
        source_names, fetch_image = image_folder.open_source_images(settings)
    else:
        tree = FileTree(parse_storage_path(settings.source[0]))
        if metadata.dataset == "smallnorb":
            source_names, fetch_image = smallnorb.open_test_images(tree)
        else:
            manifest = (parquet if metadata.dataset == "parquet" else tfrecord).build_manifest(tree, settings)
            source_names, fetch_image = manifest.names, manifest.fetch_image
    source_rows = {normalize_unicode(name): row for row, name in enumerate(source_names)}
    if missing_names := [name for name in names if name not in source_rows]:
        raise InputError(
            f"{settings.source[0]} no longer has the test image {missing_names[0]} "
            f"(missing test images: {len(missing_names):,})"
        )
    return lambda row: fetch_image(source_rows[names[row]])
