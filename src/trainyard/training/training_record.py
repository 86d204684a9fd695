"""Records the images that a run's weights are trained on, including those of its initial weights."""

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.evaluation.data_leakage import select_held_out_images
from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.models.checkpoints.training_hashes import pack_training_hashes
from trainyard.training.plan import TrainingPlan


def create_training_record(
    plan: TrainingPlan, dataset: PreparedDataset, source: CheckpointMetadata | None
) -> CheckpointMetadata:
    """Return the checkpoint metadata that describes the model and the training images of `plan`.

    `source` is the metadata of the initial weights or of a checkpoint of this run. Both give the same record, so a
    resumed run validates on the same images without reading its initial weights.
    """
    digests = dataset.read_digests(*plan.training_splits)[: plan.image_count]
    return CheckpointMetadata(
        model=plan.model_spec,
        data=plan.data.data_info,
        preprocessing=plan.data.preprocessing,
        trained_on=pack_training_hashes(digests, source.trained_on if source else None),
        has_unrecorded_images=plan.recipe.init.is_warm_start and not (source and source.has_training_record),
    )


def validate_selection_images(plan: TrainingPlan, dataset: PreparedDataset, record: CheckpointMetadata) -> None:
    """Raise `InputError` if the recipe asks for a selection on the validation split, and no held-out image remains."""
    recipe = plan.recipe
    if recipe.needs_validation and not select_held_out_images(dataset, record).dataset.metadata.splits["validation"]:
        raise InputError(
            f"tune, patience and select_by need held-out validation images, but init.weights={recipe.init.weights} "
            f"was trained on all {plan.data.splits['validation']:,} of them: add new images, or use other weights"
        )
