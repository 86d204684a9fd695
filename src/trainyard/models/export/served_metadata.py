"""The allow-list of the metadata in an export's model files, which servers and clients receive."""

import io
import zipfile

from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.models.loading.pt2_model import METADATA_FILE
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage.redaction import redact_settings

_ALLOWED_FIELDS = (
    "format",
    "step",
    "data",
    "test_accuracy",
    "test_images",
    "temperature",
    "logit_offsets",
    "code",
    "preprocessing",
    "has_unrecorded_images",
    "unfinished",
    "pretrained_licenses",
)
#: The keys that later steps read from a model's recipe, and those without which it is not a valid recipe.
_ALLOWED_RECIPE_KEYS = (
    "title",
    "steps",
    "epochs",
    "adversary",
    "train_on",
    "tta",
    "select_by",
    "balance",
    "class_weights",
)


def select_served_metadata(metadata: CheckpointMetadata, *, is_graph: bool) -> CheckpointMetadata:
    """Return the allowed part of `metadata`, for model.safetensors or, if `is_graph`, for model.onnx and model.pt2.

    A custom network is rebuilt from its options, so only a graph file can omit them.
    """
    spec = metadata.model
    omits_options = is_graph and is_custom_reference(spec.network)
    options = {name: getattr(spec, name) for name in ("options", "arguments") if getattr(spec, name)}
    recipe = None
    if metadata.recipe:
        recipe = {key: metadata.recipe[key] for key in _ALLOWED_RECIPE_KEYS if key in metadata.recipe}
        recipe["model"] = {"name": metadata.recipe["model"]["name"]}
    return CheckpointMetadata(
        model=spec.model_copy(update={name: {} for name in options} if omits_options else redact_settings(options)),
        recipe=recipe,
        **{name: getattr(metadata, name) for name in _ALLOWED_FIELDS},
    )


def restrict_graph_metadata(content: bytes, metadata: CheckpointMetadata) -> bytes:
    """Return the exported graph file `content`, which embeds `metadata`, with only the allowed part of `metadata`.

    The graph files of formats 1 and 2 embed all metadata, and the export of a graph file includes that file.
    """
    if (allowed := select_served_metadata(metadata, is_graph=True)) == metadata:
        return content
    if not zipfile.is_zipfile(io.BytesIO(content)):
        import onnx

        from trainyard.models.loading.onnx_model import METADATA_KEY

        model = onnx.load_from_string(content)
        properties = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, properties | {METADATA_KEY: allowed.model_dump_json()})
        return model.SerializeToString()
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        for member in source.infolist():
            is_metadata = member.filename.endswith(f"/extra/{METADATA_FILE}")
            target.writestr(member, allowed.model_dump_json() if is_metadata else source.read(member))
    return buffer.getvalue()
