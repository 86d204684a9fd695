"""Samples the test images to attack, and attacks them in resumable chunks so that memory use stays bounded."""

import gc
import logging
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.source import DigestArray
from trainyard.evaluation.attacks.api import AttackOutput, attack_model
from trainyard.evaluation.attacks.checkpoint import AttackCheckpointStore
from trainyard.evaluation.attacks.state import AttackState
from trainyard.models.architectures.adapters import get_max_image_area
from trainyard.runtime.allocator import release_freed_memory
from trainyard.runtime.device_transfer import to_float_pixels
from trainyard.runtime.progress import ProgressCallback
from trainyard.schemas.settings.model_steps import AttackSettings

log = logging.getLogger(__name__)

#: The maximum number of pixel values and logits in a chunk. On a GPU, a larger chunk needs no more model calls, and
#: the CIFAR test split fits in one chunk.
MAX_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**25}
#: The maximum number of pixel values in the stored examples: 129 MiB in fp32, enough for the CIFAR test split.
MAX_STORED_ELEMENTS = 11_000 * 3 * 32 * 32
MIN_DEFAULT_SAMPLE_SIZE = 1000

_MAX_PREVIEW_COUNT = 8
# The default of the `curve_images` setting depends on the image area that the network processes.
_MAX_SMALL_IMAGE_AREA = 64 * 64
_SMALL_IMAGE_CURVE_COUNT = 200
_LARGE_IMAGE_CURVE_COUNT = 50
# The checkpoint of the chunk in progress. A finished chunk's checkpoint is named after its start index.
_IN_PROGRESS_CHECKPOINT = "under-way"
_START_INDEX_KEY = "first"


def sample_by_digest(digests: DigestArray, count: int) -> NDArray[np.bool_]:
    """Return a mask of the `count` images with the smallest stored-image digests.

    This pseudorandom sample depends only on the images' content. It is therefore unbiased by order and class, equal for
    all models, and changes little when images are added.
    """
    mask = np.zeros(len(digests), np.bool_)
    mask[np.argsort(digests[:, 1], kind="stable")[:count]] = True
    return mask


def filter_test_images(dataset: PreparedDataset, stored_digests: DigestArray) -> PreparedDataset:
    """Return `dataset` with only those test images whose stored-image digest is in `stored_digests`."""
    return dataset.exclude_images(np.setdiff1d(dataset.read_digests("test")[:, 1], stored_digests), "test")


def sample_test_images(dataset: PreparedDataset, settings: AttackSettings) -> PreparedDataset:
    """Return `dataset` with a sample of its test images, or `dataset` itself if no sampling is needed.

    Duplicate images are either all included or all excluded.
    """
    sample_size = settings.sample or max(MIN_DEFAULT_SAMPLE_SIZE, _get_max_stored_count(dataset))
    if settings.limit or sample_size >= dataset.metadata.splits["test"]:
        return dataset
    digests = dataset.read_digests("test")
    return filter_test_images(dataset, digests[sample_by_digest(digests, sample_size), 1])


def _get_max_stored_count(dataset: PreparedDataset) -> int:
    """Return the maximum number of adversarial examples in an output."""
    return max(MAX_STORED_ELEMENTS // math.prod(dataset.metadata.image_shape), 1)


class AttackChunkResult(NamedTuple):
    """The retained results of one chunk, on the host. Results of consecutive chunks concatenate along dimension 0."""

    # One row per image, as in `AttackOutput`.
    labels: Tensor
    clean_correct: Tensor
    minimum_norms: Tensor
    minimum_norm_searched: Tensor
    linear_estimates: Tensor
    # One row per image whose example is stored.
    stored_examples: Tensor
    # One row for each of the first few successful attacks, which the report displays.
    preview_clean: Tensor
    preview_adversarial: Tensor
    preview_labels: Tensor
    preview_predicted: Tensor
    # One row per chunk.
    masking_indicator_counts: Tensor
    pass_counts: Tensor
    # Newline-terminated warnings, as UTF-8 bytes.
    encoded_warnings: Tensor

    @classmethod
    def from_attack_output(
        cls,
        pixels: Tensor,
        labels: Tensor,
        output: AttackOutput,
        stored_mask: Tensor,
        max_preview_count: int = _MAX_PREVIEW_COUNT,
    ) -> Self:
        """Summarize `output`, and keep the examples of only the images in `stored_mask`."""
        preview_rows = (output.clean_correct & ~output.robust[-1]).nonzero()[:max_preview_count, 0]
        encoded_warnings = "".join(f"{warning}\n" for warning in output.warnings).encode()
        result = cls(
            labels=labels,
            clean_correct=output.clean_correct,
            minimum_norms=output.minimum_norms,
            minimum_norm_searched=output.minimum_norm_searched,
            linear_estimates=output.linear_estimates,
            stored_examples=output.adversarial.cpu()[stored_mask],
            preview_clean=pixels[preview_rows],
            preview_adversarial=output.adversarial[preview_rows],
            preview_labels=labels[preview_rows],
            preview_predicted=output.predicted[preview_rows],
            masking_indicator_counts=output.masking_indicator_counts[None],
            pass_counts=torch.tensor([[output.forward_passes, output.backward_passes]]),
            encoded_warnings=torch.tensor(list(encoded_warnings), dtype=torch.uint8),
        )
        return cls(*(tensor.cpu() for tensor in result))

    @classmethod
    def concatenate(cls, results: list[Self]) -> Self:
        return cls(*map(torch.cat, zip(*results, strict=True)))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        return cls(**{field: tensors[name] for field, name in _STORED_TENSOR_NAMES.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, field) for field, name in _STORED_TENSOR_NAMES.items()}

    @property
    def warnings(self) -> list[str]:
        """The distinct warnings, in order of first occurrence."""
        return list(dict.fromkeys(bytes(self.encoded_warnings.tolist()).decode().splitlines()))

    def compute_robust_mask(self, epsilons: list[float]) -> Tensor:
        """Return bool[epsilons, images], as in `AttackOutput.robust`."""
        return self.minimum_norms > torch.tensor(epsilons, dtype=torch.float64)[:, None]


# Maps each field of `AttackChunkResult` to its tensor name in the stored format.
_STORED_TENSOR_NAMES = {
    "labels": "labels",
    "clean_correct": "clean",
    "minimum_norms": "smallest",
    "minimum_norm_searched": "searched",
    "linear_estimates": "forecasts",
    "stored_examples": "examples",
    "preview_clean": "shown_clean",
    "preview_adversarial": "shown_adversarial",
    "preview_labels": "shown_labels",
    "preview_predicted": "shown_predicted",
    "masking_indicator_counts": "doubts",
    "pass_counts": "passes",
    "encoded_warnings": "warning_text",
}


class ChunkedAttack:
    """An attack on the first `len(digests)` test images of `dataset`, whose digests are `digests`."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dataset: PreparedDataset,
        digests: DigestArray,
        settings: AttackSettings,
        checkpoint_store: AttackCheckpointStore,
    ) -> None:
        self._model = model
        self._device = device
        self._dataset = dataset
        self._digests = digests
        self._settings = settings
        self._checkpoint_store = checkpoint_store
        #: The images whose examples are in `AttackChunkResult.stored_examples`.
        self.stored_mask = torch.from_numpy(sample_by_digest(digests, _get_max_stored_count(dataset)))
        self._results: list[AttackChunkResult] = []
        self._unsaved_results: dict[int, AttackChunkResult] = {}  # by start index
        self._start_index = 0

    def run(self, report_progress: ProgressCallback) -> AttackChunkResult:
        """Resume from any stored checkpoints, attack the remaining chunks, and return the results of all images."""
        resume_state = self._restore_checkpoints()
        while self._start_index < len(self._digests):
            result = self._attack_next_chunk(resume_state, report_progress)
            resume_state = None
            self._unsaved_results[self._start_index] = result
            self._append_result(result)
            if self._start_index < len(self._digests):
                gc.collect()  # frees the optimized model copies, which are in reference cycles
                self._save_if_due(None)
            release_freed_memory()
        result = AttackChunkResult.concatenate(self._results)
        self._results, self._unsaved_results = [], {}
        release_freed_memory()
        return result

    def _attack_next_chunk(
        self, resume_state: AttackState | None, report_progress: ProgressCallback
    ) -> AttackChunkResult:
        settings = self._settings
        chunk_size = resume_state.image_count if resume_state else self._compute_chunk_size()
        rows = slice(self._start_index, self._start_index + chunk_size)
        columns = zip(*self._dataset.iter_chunks("test", rows.start, rows.stop), strict=True)
        images, labels = (torch.from_numpy(np.concatenate(arrays)).to(self._device) for arrays in columns)
        release_freed_memory()  # the buffers of the reader threads
        pixels = to_float_pixels(images)

        def report_chunk_progress(fraction: float) -> None:
            report_progress((rows.start + fraction * chunk_size) / len(self._digests), settings.attack)

        output = attack_model(
            self._model,
            pixels,
            labels,
            attack=settings.attack,
            norm=settings.norm,
            epsilons=settings.epsilons,
            steps=settings.steps,
            seed=settings.seed,
            precision=settings.precision,
            minimum_norm_mask=self._select_curve_images(pixels, rows),
            on_progress=report_chunk_progress,
            resume_state=resume_state,
            on_checkpoint=self._save_if_due,
        )
        max_preview_count = _MAX_PREVIEW_COUNT - sum(len(result.preview_labels) for result in self._results)
        return AttackChunkResult.from_attack_output(pixels, labels, output, self.stored_mask[rows], max_preview_count)

    def _compute_chunk_size(self) -> int:
        """Divide the remaining images evenly, because a small last chunk needs nearly as many calls as a full one."""
        metadata = self._dataset.metadata
        elements_per_image = math.prod(metadata.image_shape) + len(metadata.classes)
        max_chunk_size = max(MAX_CHUNK_ELEMENTS[self._device.type] // elements_per_image, 1)
        remaining_count = len(self._digests) - self._start_index
        return math.ceil(remaining_count / math.ceil(remaining_count / max_chunk_size))

    def _select_curve_images(self, pixels: Tensor, rows: slice) -> Tensor | None:
        """Return a mask of the images in `rows` that need a minimum-norm search, or None if `curve_images` is 0."""
        is_small = get_max_image_area(self._model, pixels) <= _MAX_SMALL_IMAGE_AREA
        image_count = self._settings.curve_images
        if image_count is None:
            image_count = _SMALL_IMAGE_CURVE_COUNT if is_small else _LARGE_IMAGE_CURVE_COUNT
        return torch.from_numpy(sample_by_digest(self._digests, image_count)[rows]) if image_count else None

    def _append_result(self, result: AttackChunkResult) -> None:
        self._results.append(result)
        self._start_index += len(result.labels)

    def _restore_checkpoints(self) -> AttackState | None:
        """Load the results of the finished chunks, and return the state of the next chunk if one was saved."""
        while tensors := self._checkpoint_store.load(str(self._start_index)):
            self._append_result(AttackChunkResult.from_tensors(tensors))
        state = None
        tensors = self._checkpoint_store.load(_IN_PROGRESS_CHECKPOINT)
        if tensors and int(tensors[_START_INDEX_KEY]) == self._start_index:
            state = AttackState.from_tensors(tensors)
        if state or self._results:
            log.info("resuming the attack")
        return state

    def _save_if_due(self, snapshot_state: Callable[[], AttackState] | None) -> None:
        """Save the unsaved chunk results and the current chunk's state, if the save interval has elapsed."""
        store = self._checkpoint_store
        if not store.is_save_due:
            return
        for start_index, result in self._unsaved_results.items():
            store.save(str(start_index), result.to_tensors())
        self._unsaved_results.clear()
        if snapshot_state:
            position = {_START_INDEX_KEY: torch.tensor(self._start_index)}
            store.save(_IN_PROGRESS_CHECKPOINT, snapshot_state().to_tensors() | position)
        release_freed_memory()
