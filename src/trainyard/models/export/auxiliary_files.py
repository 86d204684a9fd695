"""Builds the files that accompany an exported model: client files, the model card and tensor dumps."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2
import numpy as np
from torch import Tensor

from trainyard.data.images import preprocess
from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.models.state_dict import select_tensors
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.model import CALIBRATION_FILE, CLASSES_FILE, PREPROCESS_SCRIPT_FILE, PREPROCESSING_FILE

_MAX_MATLAB_NAME_LENGTH = 63


def build_client_files(metadata: CheckpointMetadata, calibration: TemperatureScaling) -> dict[str, bytes]:
    """Return, by file name, the files that a client needs to preprocess images and interpret logits."""
    return {
        PREPROCESS_SCRIPT_FILE: Path(preprocess.__file__).read_bytes(),  # the same code that prepare runs
        PREPROCESSING_FILE: metadata.served_preprocessing.model_dump_json(indent=1).encode(),
        CLASSES_FILE: json.dumps(metadata.model.classes, indent=1).encode(),
        CALIBRATION_FILE: calibration.model_dump_json(indent=1).encode(),
    }


def render_model_card(**context: object) -> bytes:
    """Render card.md.j2 with the template variables in `context`."""
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters |= {"escape_markdown": _escape_markdown, "format_percentage": format_percentage}
    template = Path(__file__).with_name("card.md.j2").read_text("utf-8")
    return environment.from_string(template).render(context).encode()


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\`*_{}\[\]()<>#!|&~$:@])", r"\\\1", " ".join(str(value).split()))


def select_tensor_arrays(tensors: Mapping[str, Tensor], patterns: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the `tensors` that match `patterns` as NumPy arrays. See `select_tensors` for the pattern syntax."""
    selected_names = select_tensors(tensors, patterns, "tensors", match_substrings=True)
    return {name: tensor.numpy() for name, tensor in tensors.items() if name in selected_names}


def encode_tensor_arrays(arrays: dict[str, np.ndarray], file_format: str) -> bytes:
    """Serialize `arrays` in `file_format`, which is `npz` for NumPy or `mat` for MATLAB."""
    buffer = io.BytesIO()
    if file_format == "npz":
        np.savez(buffer, allow_pickle=False, **arrays)
    else:
        import scipy.io

        scipy.io.savemat(buffer, dict(zip(_convert_to_matlab_names(arrays), arrays.values(), strict=True)))
    return buffer.getvalue()


def _convert_to_matlab_names(names: Iterable[str]) -> list[str]:
    """Return unique MATLAB identifiers. An invalid, overlong or duplicate identifier is prefixed with its index."""
    identifiers: list[str] = []
    for index, name in enumerate(names):
        identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
        if not identifier[0].isalpha() or len(identifier) > _MAX_MATLAB_NAME_LENGTH or identifier in identifiers:
            identifier = f"t{index}_{identifier[-50:]}"
        identifiers.append(identifier)
    return identifiers
