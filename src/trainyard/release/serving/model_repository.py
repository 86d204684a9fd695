"""Writes the files with which Triton and KServe serve one version of a published location."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainyard.errors import CorruptDataError
from trainyard.release.serving.kserve import build_inference_service, update_inference_service
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.model import (
    CLASSES_FILE,
    CLIENT_FILES,
    MAX_ONNX_IR_VERSION,
    MODEL_FILE,
    ONNX_FILE,
    PREPROCESSING_FILE,
)
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.storage.model_repository import MODEL_DIRECTORY, TRITON_CONFIG_FILE, parse_pinned_version
from trainyard.storage.path import PathNotFoundError
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

INFERENCE_SERVICE_FILE = "inference-service.yaml"
CLIENT_SCRIPT = "client.py"
#: Patterns for the files that `write_serving_files` writes for every version.
SERVING_FILES = [TRITON_CONFIG_FILE, f"{MODEL_DIRECTORY}/labels-*.txt", INFERENCE_SERVICE_FILE, CLIENT_SCRIPT]

_PIXELS_PER_BATCH = 2**21
_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 256
#: The parts of config.pbtxt that depend on the version. In each pattern, group 1 is that part.
_VERSION_SETTING_PATTERNS = [
    r"(?m)^[^#\n]*?\b(version_policy\s*:?\s*\{(?:[^{}]|\{[^{}]*\})*\})",
    r'name\s*:\s*"pixels"[^}]*?\bdims\s*:\s*(\[[^\]]*\])',
    r'name\s*:\s*"scores"[^}]*?\bdims\s*:\s*(\[[^\]]*\])',
]


def find_serving_problem(model_files: ArtifactReader[Any], *, requires_onnx: bool = True) -> str | None:
    """Return the reason why an export or a version cannot be served, as a clause, or None if it can.

    Every file that the server, client.py or `--model` needs is read and verified against its digest.
    """
    listed_names = model_files.result.files
    # Format 1 has none of the client's files, and `write_serving_files` derives them from `MODEL_FILE`.
    client_names = CLIENT_FILES if listed_names.keys() & CLIENT_FILES else []
    for name in [*([ONNX_FILE] if requires_onnx else []), *client_names, MODEL_FILE]:
        if name not in listed_names:
            return f"it has no {name}"
        try:
            content = model_files.read(name)
        except PathNotFoundError:
            return f"its {name} is missing"
        except CorruptDataError:
            return f"its {name} is corrupt"
        # An ONNX file starts with the protobuf tag of `ir_version`, followed by the value.
        if name == ONNX_FILE and content.startswith(b"\x08") and content[1] > MAX_ONNX_IR_VERSION:
            return f"its {name} has IR version {content[1]}, but Triton loads at most {MAX_ONNX_IR_VERSION}"
    return None


def read_client_files(model_files: ArtifactReader[Any]) -> dict[str, bytes]:
    """Return the files of a stored version that `write_serving_files` needs, by name."""
    names = model_files.result.files.keys() & CLIENT_FILES or {MODEL_FILE}
    return {name: model_files.read(name) for name in names}


def write_serving_files(writer: ArtifactWriter, version: int, version_files: Mapping[str, bytes]) -> None:
    """Stage the serving files of `version`, and preserve the user's edits to them.

    The commit copies the files in this order. Everything that the server needs precedes config.pbtxt. The manifest
    follows it, so that a new annotation never restarts a pod with the previous version.
    """
    client_files = {} if version_files.keys() & CLIENT_FILES else _build_format_1_client_files(version_files)
    for name, content in client_files.items():
        writer.write(name, content)
    all_files = {**version_files, **client_files}
    classes = json.loads(all_files[CLASSES_FILE])
    preprocessing = Preprocessing.model_validate_json(all_files[PREPROCESSING_FILE])
    labels_file = f"labels-{version}.txt"
    config = build_triton_config(version, preprocessing, len(classes), labels_file)
    manifest_file = writer.location / INFERENCE_SERVICE_FILE
    previous_manifest = manifest_file.read().decode(errors="replace") if manifest_file.exists() else ""

    _write_editable_file(writer, CLIENT_SCRIPT, Path(__file__).with_name(CLIENT_SCRIPT).read_text(encoding="utf-8"))
    _write_editable_file(writer, f"{MODEL_DIRECTORY}/{labels_file}", format_labels_file(classes))
    _write_editable_file(writer, TRITON_CONFIG_FILE, config, lambda edited: _update_triton_config(edited, config))
    _write_editable_file(
        writer,
        INFERENCE_SERVICE_FILE,
        build_inference_service(writer.location, version, previous_manifest),
        lambda edited: update_inference_service(edited, version),
    )


def _write_editable_file(
    writer: ArtifactWriter, name: str, generated_text: str, update_text: Callable[[str], str | None] = str
) -> None:
    """Write `generated_text` to the file `name`, or, if a user has edited that file, `update_text` of its content.

    If `update_text` returns None, the edited file is saved under another name, and `generated_text` replaces it.
    """
    if (edited_content := writer.read_edited_file(name)) is not None:
        text = update_text(edited_content.decode(errors="surrogateescape"))
        if text is None:
            backup_name = f"{name}.edited-{hashlib.sha256(edited_content).hexdigest()[:8]}"
            writer.write_permanent(backup_name, edited_content)
            log.warning("cannot set the version in the edited %s, which is moved to %s", name, backup_name)
        elif text != generated_text:
            log.info("keeping the edits to %s; delete that file to have it generated again", name)
            writer.write_permanent(name, text.encode(errors="surrogateescape"))
            return
    writer.write(name, generated_text.encode())


def _build_format_1_client_files(version_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Derive the client's files, which a format 1 export lacks, from its checkpoint."""
    # These modules import PyTorch, which publishing a later format does not need.
    from trainyard.models.checkpoints.serialization import deserialize_checkpoint
    from trainyard.models.export.auxiliary_files import build_client_files

    checkpoint = deserialize_checkpoint(version_files[MODEL_FILE], MODEL_FILE)
    return build_client_files(checkpoint.metadata, TemperatureScaling())


def build_triton_config(version: int, preprocessing: Preprocessing, class_count: int, labels_file: str) -> str:
    """Build config.pbtxt. It pins `version`, because the highest version may be incomplete or rolled back."""
    batch_size = _PIXELS_PER_BATCH // (preprocessing.height * preprocessing.width)
    return f"""\
backend: "onnxruntime"
version_policy {{ specific {{ versions: {version} }} }}
max_batch_size: {min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)}
dynamic_batching {{ }}
input {{
  name: "pixels"
  data_type: TYPE_FP32
  dims: [{preprocessing.channels}, {preprocessing.height}, {preprocessing.width}]
}}
output {{
  name: "scores"
  data_type: TYPE_FP32
  dims: [{class_count}]
  label_filename: "{labels_file}"
}}
"""


def _update_triton_config(config: str, generated_config: str) -> str | None:
    """Return an edited `config` with the version's settings from `generated_config`, or None if one is missing."""
    for pattern in _VERSION_SETTING_PATTERNS:
        if not (match := re.search(pattern, config)):
            return None
        config = config[: match.start(1)] + re.findall(pattern, generated_config)[0] + config[match.end(1) :]
    version = parse_pinned_version(generated_config.encode())
    return re.sub(r'"labels-\d+\.txt"', f'"labels-{version}.txt"', config)


def format_labels_file(classes: list[str]) -> str:
    """Format one line per class. A line break in a name becomes a space, because it would shift all later labels."""
    return "".join(f"{' '.join(name.splitlines())}\n" for name in classes)
