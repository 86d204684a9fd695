"""Implements the attack step: measures a model's accuracy under attack, and estimates its robustness curve."""

import logging

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.source import DigestArray, compute_digest64
from trainyard.errors import InputError
from trainyard.evaluation.attacks.checkpoint import CHECKPOINT_FILE_PATTERN, AttackCheckpointStore, encode_tensors
from trainyard.evaluation.attacks.gradient_masking import get_masking_status
from trainyard.evaluation.attacks.threat_model import Norm
from trainyard.evaluation.chunked_attack import AttackChunkResult, ChunkedAttack, sample_test_images
from trainyard.evaluation.confidence_interval import compute_wilson_interval
from trainyard.evaluation.data_leakage import exclude_training_images
from trainyard.evaluation.transfer_attack import get_example_keys, replay_examples
from trainyard.models.custom_code import compute_code_cache_key
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.loader import load_model_for_dataset
from trainyard.runtime.device import initialize_device
from trainyard.runtime.device_transfer import transfer_module
from trainyard.runtime.out_of_memory import translate_out_of_memory_error
from trainyard.runtime.progress import track_progress
from trainyard.schemas.results.attack_outcomes import AttackOutcomes
from trainyard.schemas.results.evaluation import (
    ADVERSARIAL_FILE,
    EXAMPLES_FILE,
    OUTCOMES_FILE,
    AttackResult,
    RobustnessCurve,
    RobustnessMetrics,
)
from trainyard.schemas.settings.model_steps import AttackSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

NormArray = NDArray[np.float64]

_MAX_CURVE_POINTS = 256
_NEIGHBOR_COUNT = 45
# An estimate is capped at this multiple of its neighbors' largest norm, because a linear estimate is far too large
# where the gradient happens to be small.
_MAX_NEIGHBOR_NORM_RATIO = 2


def evaluate_robustness(
    data_directory: StoragePath, model_reference: str, output_directory: StoragePath, settings: AttackSettings
) -> AttackResult:
    """Attack the model at `model_reference`, or replay stored examples if `settings.replay` is set.

    An interrupted attack resumes if it is run again with the same arguments.
    """
    file_patterns = [ADVERSARIAL_FILE, EXAMPLES_FILE, OUTCOMES_FILE, CHECKPOINT_FILE_PATTERN]
    with (
        ArtifactWriter(output_directory, "attack", file_patterns) as output,
        translate_out_of_memory_error("the model and the attacked images", "pass a lower --limit"),
    ):
        replay_source = None
        if settings.replay:
            replay_source = ArtifactReader.open(parse_storage_path(settings.replay), AttackResult)
            settings = _resolve_replay_settings(replay_source, settings, output_directory)
        dataset = PreparedDataset(data_directory)
        device = initialize_device(settings.device)
        model = load_model_for_dataset(model_reference, settings, dataset.metadata)
        held_out = exclude_training_images(dataset, settings, model)
        input_digests = {"data": dataset.metadata.data_info.digest, **model.identity.input_digests}
        module = transfer_module(model.module, device)

        checkpoint_store = None
        if replay_source:
            pixels, labels, attack_output, digests = replay_examples(
                replay_source, module, device, dataset, held_out.dataset, settings.limit
            )
            stored_mask = torch.zeros(len(labels), dtype=torch.bool)
            combined = AttackChunkResult.from_attack_output(pixels, labels, attack_output, stored_mask)
            sampled_from = replay_source.result.sampled_from
        else:
            sample = sample_test_images(held_out.dataset, settings)
            sampled_from = None if sample is held_out.dataset else held_out.dataset.metadata.splits["test"]
            digests = sample.read_digests("test")[: settings.limit]
            checkpoint_directory = parse_storage_path(settings.progress) if settings.progress else None
            checkpoint_key = _compute_checkpoint_key(input_digests, model, digests, settings)
            checkpoint_store = AttackCheckpointStore(output, checkpoint_key, checkpoint_directory)
            attack = ChunkedAttack(module, device, sample, digests, settings, checkpoint_store)
            with track_progress("attack") as report_progress:
                combined = attack.run(report_progress)
            output.write(ADVERSARIAL_FILE, _encode_stored_examples(combined, digests, attack.stored_mask, settings))
        outcomes = _build_outcomes(combined, digests, settings)
        output.write(OUTCOMES_FILE, outcomes.encode())
        output.write(EXAMPLES_FILE, _encode_preview_examples(combined))

        warnings = [*model.warnings, *held_out.warnings, *combined.warnings]
        for warning in warnings:
            log.warning("%s", warning)
        class_names = dataset.metadata.classes
        linear_estimates = combined.linear_estimates.double().numpy()
        masking_status = get_masking_status(combined.masking_indicator_counts.sum(0), combined.warnings)
        forward_passes, backward_passes = combined.pass_counts.sum(0).tolist()
        result = output.commit(
            AttackResult(
                settings=settings.model_dump() | {"epsilon": settings.epsilons},
                inputs=input_digests,
                model=model.info,
                classes=class_names,
                count=len(digests),
                left_out=held_out.excluded_count,
                sampled_from=sampled_from,
                class_counts=combined.labels.bincount(minlength=len(class_names)).tolist(),
                clean_correct=int(combined.clean_correct.sum()),
                results=_compute_robustness_metrics(combined, settings, len(class_names)),
                curve=compute_robustness_curve(outcomes, linear_estimates, settings.norm, settings.epsilons),
                masking=None if replay_source else masking_status,
                warnings=warnings,
                forward_passes=forward_passes,
                backward_passes=backward_passes,
            )
        )
        if checkpoint_store:
            checkpoint_store.delete_all()
        return result


def _resolve_replay_settings(
    source: ArtifactReader[AttackResult], settings: AttackSettings, output_directory: StoragePath
) -> AttackSettings:
    """Return `settings` with the norm and the epsilons of `source`, and with `limit` at most its image count."""
    if source.location == output_directory:
        raise InputError(
            f"out and replay are both {output_directory}, which would overwrite the examples: choose a different out"
        )
    source_metrics = source.result.results
    image_count = source.result.count
    return settings.copy_with_overrides(
        {
            "norm": source_metrics[0].norm,
            "epsilon": [metrics.epsilon for metrics in source_metrics],
            "limit": min(image_count, settings.limit or image_count),
        }
    )


def _compute_checkpoint_key(
    input_digests: dict[str, str], model: LoadedModel, image_digests: DigestArray, settings: AttackSettings
) -> str:
    """Hash everything that determines whether an attack checkpoint is valid. The structure is part of the format."""
    code_key = compute_code_cache_key(model.spec.network) if model.source_hashes else ""
    inputs = [input_digests, model.identity.logit_digests, code_key, compute_digest64(image_digests.tobytes())]
    return compute_json_digest([inputs, settings.model_dump(exclude={"progress"})])


def _compute_robustness_metrics(
    result: AttackChunkResult, settings: AttackSettings, class_count: int
) -> list[RobustnessMetrics]:
    image_count = len(result.labels)
    metrics = []
    for epsilon, is_robust in zip(settings.epsilons, result.compute_robust_mask(settings.epsilons), strict=True):
        robust_count = int(is_robust.sum())
        metrics.append(
            RobustnessMetrics(
                attack="replay" if settings.replay else settings.attack,
                norm=settings.norm,
                epsilon=epsilon,
                robust_correct=robust_count,
                robust_accuracy=robust_count / image_count,
                interval=compute_wilson_interval(robust_count, image_count),
                class_correct=result.labels[is_robust].bincount(minlength=class_count).tolist(),
            )
        )
    return metrics


def _build_outcomes(result: AttackChunkResult, digests: DigestArray, settings: AttackSettings) -> AttackOutcomes:
    return AttackOutcomes(
        digests=digests,
        labels=result.labels.numpy(),
        clean=result.clean_correct.numpy(),
        robust=result.compute_robust_mask(settings.epsilons).numpy(),
        smallest=result.minimum_norms.numpy(),
        searched=result.minimum_norm_searched.numpy(),
    )


def _encode_stored_examples(
    result: AttackChunkResult, digests: DigestArray, stored_mask: Tensor, settings: AttackSettings
) -> bytes:
    return encode_tensors(
        images=result.stored_examples,
        labels=result.labels[stored_mask],
        robust=result.compute_robust_mask(settings.epsilons)[:, stored_mask],
        digests=get_example_keys(digests)[stored_mask],
    )


def _encode_preview_examples(result: AttackChunkResult) -> bytes:
    return encode_tensors(
        clean=result.preview_clean,
        adversarial=result.preview_adversarial,
        labels=result.preview_labels,
        predicted=result.preview_predicted,
    )


def compute_robustness_curve(
    outcomes: AttackOutcomes, linear_estimates: NormArray, norm: Norm, epsilons: list[float]
) -> RobustnessCurve | None:
    """Estimate the accuracy at every epsilon, or return None if no image had a minimum-norm search.

    The curve is exact at the attacked `epsilons`. Between them, it is extrapolated from the searched images.
    """
    if not outcomes.searched.any():
        return None
    norms = np.sort(_estimate_minimum_norms(outcomes, linear_estimates, epsilons)[outcomes.clean])
    finite_norms = norms[np.isfinite(norms)]
    point_count = min(len(finite_norms), _MAX_CURVE_POINTS)
    quantiles = finite_norms[np.linspace(0, len(finite_norms) - 1, point_count).round().astype(int)]
    curve_epsilons = np.unique([0, *epsilons, *quantiles])
    robust_counts = len(norms) - np.searchsorted(norms, curve_epsilons, side="right")
    median = float(np.median(norms)) if len(norms) else np.inf
    return RobustnessCurve(
        norm=norm,
        epsilons=curve_epsilons.tolist(),
        accuracies=(robust_counts / len(outcomes.clean)).tolist(),
        median=median if np.isfinite(median) else None,
        searched=int(outcomes.searched.sum()),
    )


def _estimate_minimum_norms(outcomes: AttackOutcomes, linear_estimates: NormArray, epsilons: list[float]) -> NormArray:
    """Return the minimum norm of each searched image, and an estimate for every other image.

    An estimate is clipped to the interval between the largest failed and the smallest successful epsilon, so that the
    curve agrees with the measured robust accuracies.
    """
    norms = outcomes.smallest.copy()
    is_measured = outcomes.clean & outcomes.searched
    if not is_measured.any():
        return norms
    linear_estimates = np.clip(linear_estimates, 1e-12, 1e12)
    interval_edges = np.array([0, *epsilons, np.inf])
    interval_indices = outcomes.robust.sum(0)
    needs_estimate = outcomes.clean & ~outcomes.searched
    for interval in np.unique(interval_indices[needs_estimate]):
        is_in_interval = interval_indices == interval
        rows = np.flatnonzero(needs_estimate & is_in_interval)
        is_reference = is_measured & is_in_interval
        if not is_reference.any():
            is_reference = is_measured
        estimates = _correct_linear_estimates(
            linear_estimates[rows], linear_estimates[is_reference], outcomes.smallest[is_reference]
        )
        norms[rows] = np.clip(estimates, np.nextafter(interval_edges[interval], np.inf), interval_edges[interval + 1])
    return norms


def _correct_linear_estimates(
    estimates: NormArray, reference_estimates: NormArray, reference_norms: NormArray
) -> NormArray:
    """Multiply each estimate by the median ratio of norm to estimate among its nearest reference images."""
    order = np.argsort(reference_estimates, kind="stable")
    neighbor_count = min(_NEIGHBOR_COUNT, len(order))
    windows = sliding_window_view(order, neighbor_count)
    insertion_indices = np.searchsorted(reference_estimates[order], estimates)
    window_indices = (insertion_indices - neighbor_count // 2).clip(0, len(windows) - 1)
    ratios = np.median((reference_norms / reference_estimates)[windows], axis=1)
    upper_bounds = _MAX_NEIGHBOR_NORM_RATIO * reference_norms[windows].max(1)
    corrected: NormArray = np.minimum(estimates * ratios[window_indices], upper_bounds[window_indices])
    return corrected
