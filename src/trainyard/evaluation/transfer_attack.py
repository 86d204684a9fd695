"""Evaluates a model on stored adversarial examples, which an attack generated against a different model."""

from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.source import DigestArray
from trainyard.errors import InputError
from trainyard.evaluation.attacks.api import AttackOutput
from trainyard.evaluation.attacks.gradient_masking import create_indicator_counts
from trainyard.evaluation.attacks.threat_model import ThreatModel, validate_images
from trainyard.evaluation.chunked_attack import filter_test_images
from trainyard.evaluation.evaluator import Evaluator
from trainyard.runtime.allocator import release_freed_memory
from trainyard.runtime.device_transfer import to_float_pixels
from trainyard.schemas.results.evaluation import ADVERSARIAL_FILE, AttackResult
from trainyard.storage.reader import ArtifactReader

_NORM_TOLERANCE = 5e-5  # the rounding error of an L2 norm over a large image
_TRANSFER_WARNING = (
    "These examples were generated against another model. Classifying them correctly is no evidence of robustness."
)


class ReplayResult(NamedTuple):
    """The clean test images that have a stored example, and the model's results on those examples."""

    pixels: Tensor
    labels: Tensor
    attack_output: AttackOutput
    digests: DigestArray


def get_example_keys(digests: DigestArray) -> Tensor:
    """Return the stored-image digests as int64. They link examples to test images, whichever images are excluded."""
    return torch.from_numpy(digests[:, 1].copy().view(np.int64))


def replay_examples(
    attack_artifact: ArtifactReader[AttackResult],
    model: nn.Module,
    device: torch.device,
    full_dataset: PreparedDataset,
    held_out_dataset: PreparedDataset,
    limit: int | None = None,
) -> ReplayResult:
    """Evaluate `model` on the first `limit` stored examples whose clean images are in `held_out_dataset`.

    `held_out_dataset` is `full_dataset` without the model's training images.

    Raises:
        InputError: The examples were not generated from these test images, or are not within epsilon of them.
    """
    location = attack_artifact.location
    stored = _migrate_format_1(load(attack_artifact.read(ADVERSARIAL_FILE)), full_dataset)
    dataset = filter_test_images(held_out_dataset, stored["digests"].numpy().view(np.uint64))
    digests = dataset.read_digests("test")
    image_keys = get_example_keys(digests)
    index_by_key = {key: index for index, key in enumerate(image_keys.tolist())}
    example_keys = stored["digests"].tolist()
    index_pairs = [(index, index_by_key[key]) for index, key in enumerate(example_keys) if key in index_by_key][:limit]
    if not index_pairs:
        raise InputError(
            f"the examples in {location} were generated from other test images, or from images that the model was "
            f"trained on"
        )
    example_indices, image_indices = torch.tensor(index_pairs).unbind(1)
    images, dataset_labels = map(torch.from_numpy, dataset.load_splits("test", limit=int(image_indices.max()) + 1))
    is_relabeled = dataset_labels[image_indices] != stored["labels"][example_indices]
    # Duplicate images have the same digest, but may have different labels.
    is_relabeled &= ~_is_duplicate(image_keys)[image_indices]
    if stored["images"].shape[1:] != images.shape[1:] or is_relabeled.any():
        raise InputError(
            f"the examples in {location} were generated from other test images: the image shape or the labels differ"
        )

    release_freed_memory()
    examples = stored.pop("images")[example_indices].to(device)
    release_freed_memory()
    pixels = to_float_pixels(images[image_indices].to(device))
    labels = stored["labels"][example_indices].to(device)
    # Where the source model was robust at an epsilon, there is no example for that epsilon.
    source_robust = stored["robust"][:, example_indices].to(device)
    threat_models = [ThreatModel(metrics.norm, metrics.epsilon) for metrics in attack_artifact.result.results]
    validate_images(examples)
    norms = threat_models[0].compute_norm(examples - pixels)
    for threat_model, is_robust in zip(threat_models, source_robust, strict=True):
        epsilon = threat_model.epsilon
        if not (norms[~is_robust] <= epsilon + _NORM_TOLERANCE * (1 + epsilon)).all():
            raise InputError(f"{location} contains examples that are not within epsilon={epsilon:g} of the test images")

    evaluator = Evaluator(model, device, torch.float32)
    clean_correct = evaluator(pixels, labels).predicted.to(device) == labels
    predicted = evaluator(examples, labels).predicted.to(device)
    robust = clean_correct & (source_robust | (predicted == labels))
    epsilons = torch.tensor([*(threat_model.epsilon for threat_model in threat_models), torch.inf], dtype=torch.float64)
    attack_output = AttackOutput(
        clean_correct=clean_correct,
        robust=robust,
        adversarial=examples,
        predicted=predicted,
        minimum_norms=epsilons[robust.sum(0).cpu()].where(clean_correct.cpu(), 0),
        minimum_norm_searched=torch.zeros(len(labels), dtype=torch.bool),
        linear_estimates=torch.full((len(labels),), torch.inf),
        masking_indicator_counts=create_indicator_counts(),
        warnings=[_TRANSFER_WARNING],
        forward_passes=2 * len(labels),
        backward_passes=0,
    )
    return ReplayResult(pixels, labels, attack_output, digests[image_indices.numpy()])


def _migrate_format_1(tensors: dict[str, Tensor], full_dataset: PreparedDataset) -> dict[str, Tensor]:
    """Add the `digests` tensor if it is missing. Format 1 always stored the first test images, with none excluded."""
    if "digests" not in tensors:
        tensors["digests"] = get_example_keys(full_dataset.read_digests("test"))[: len(tensors["labels"])]
    return tensors


def _is_duplicate(values: Tensor) -> Tensor:
    _, inverse_indices, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[inverse_indices] > 1
