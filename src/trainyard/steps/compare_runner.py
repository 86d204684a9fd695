"""Runs the compare step: tabulates several models' metrics, and transfers adversarial examples between them."""

from typing import Any, NamedTuple

import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.evaluation.data_leakage import NO_TRAINING_RECORD_WARNING, exclude_training_images
from trainyard.evaluation.transfer_attack import replay_examples
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.loader import load_model_for_dataset
from trainyard.release.formatting import find_recipe_differences
from trainyard.release.reports.rendering import render_template
from trainyard.runtime.device import initialize_device
from trainyard.runtime.device_transfer import transfer_module
from trainyard.schemas.results.evaluation import AttackResult, ComparedModel, CompareResult, EvaluateResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.schemas.settings.model_steps import CompareSettings
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter


class _ModelArtifacts(NamedTuple):
    evaluation: ArtifactReader[EvaluateResult]
    attack: ArtifactReader[AttackResult]


def compare_models(
    data: StoragePath,
    evaluations: list[StoragePath],
    attacks: list[StoragePath],
    out: StoragePath,
    settings: CompareSettings,
) -> CompareResult:
    """Compare the models of `evaluations`. `attacks` holds one output for each of them, in any order.

    Raises:
        InputError: The outputs differ in their data or attack settings, or a model changed after its evaluation.
    """
    with ArtifactWriter(out, "compare", [REPORT_FILE]) as writer:
        dataset = PreparedDataset(data)
        pairs = _match_attacks_to_evaluations(evaluations, attacks, dataset)
        models = [load_model_for_dataset(str(pair.evaluation.location), settings, dataset.metadata) for pair in pairs]
        for model, (evaluation, _) in zip(models, pairs, strict=True):
            if changes := model.identity.find_differences(evaluation.result.model_metadata.identity):
                raise InputError(f"the model in {evaluation.location} has changed in its {', '.join(changes)}")
        held_out = exclude_training_images(dataset, settings, *models)
        device = initialize_device(settings.device)
        columns = [_compute_transfer_accuracies(model, pairs, dataset, held_out.dataset, device) for model in models]
        differences = find_recipe_differences([pair.evaluation.result.recipe for pair in pairs])
        result = CompareResult(
            settings=settings.model_dump(),
            inputs={"data": dataset.metadata.data_info.digest},
            data=dataset.metadata.data_info,
            contenders=list(map(_summarize_model, models, pairs, differences)),
            transfer=[list(row) for row in zip(*columns, strict=True)],
            left_out=held_out.excluded_count,
        )
        writer.write(REPORT_FILE, render_template("compare.html", result=result))
        return writer.commit(result)


def _match_attacks_to_evaluations(
    evaluation_directories: list[StoragePath], attack_directories: list[StoragePath], dataset: PreparedDataset
) -> list[_ModelArtifacts]:
    """Pair the outputs by model identity, because KFP collects the outputs of a loop in an arbitrary order."""
    attacks = [ArtifactReader.open(directory, AttackResult) for directory in attack_directories]
    pairs = []
    for directory in evaluation_directories:
        evaluation = ArtifactReader.open(directory, EvaluateResult)
        if evaluation.result.data.digest != dataset.metadata.data_info.digest:
            raise InputError(f"{directory} was evaluated on other data")
        if not (matches := [attack for attack in attacks if not evaluation.result.find_differences(attack.result)]):
            raise InputError(f"none of the attacks is about the model in {directory}")
        pairs.append(_ModelArtifacts(evaluation, matches[0]))
    results = [pair.attack.result for pair in pairs]
    threats = {(result.results[-1].attack, result.results[-1].norm, result.results[-1].epsilon) for result in results}
    if len(threats) != 1 or len({result.count for result in results if not result.left_out}) > 1:
        raise InputError("the attacks differ in their kind, norm, largest epsilon or number of images")
    return sorted(pairs, key=lambda pair: (pair.evaluation.result.title, str(pair.evaluation.result.recipe)))


def _compute_transfer_accuracies(
    model: LoadedModel,
    pairs: list[_ModelArtifacts],
    full_dataset: PreparedDataset,
    held_out_dataset: PreparedDataset,
    device: torch.device,
) -> list[float]:
    """Return the accuracy of `model` on the adversarial examples of each attack in `pairs`."""
    module = transfer_module(model.module, device)
    replays = [replay_examples(pair.attack, module, device, full_dataset, held_out_dataset) for pair in pairs]
    module.cpu()
    return [int(replay.attack_output.robust[-1].sum()) / len(replay.labels) for replay in replays]


def _summarize_model(model: LoadedModel, pair: _ModelArtifacts, differences: dict[str, Any]) -> ComparedModel:
    evaluation, attack = pair.evaluation.result, pair.attack.result
    record_warnings = [] if model.checkpoint.metadata.has_training_record else [NO_TRAINING_RECORD_WARNING]
    return ComparedModel(
        title=evaluation.title,
        differences=differences,
        accuracy=evaluation.accuracy,
        robustness=attack.results[-1],
        count=evaluation.count,
        attacked=attack.count,
        parameters=model.parameter_count,
        training_seconds=evaluation.history.seconds if evaluation.history else None,
        warnings=list(dict.fromkeys([*record_warnings, *evaluation.warnings, *attack.warnings])),
    )
