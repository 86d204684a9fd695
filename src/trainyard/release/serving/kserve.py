"""Builds the KServe InferenceService manifest of a published location, and updates one that a user has edited."""

import hashlib
import re
import textwrap

import yaml

from trainyard.storage.model_repository import MODEL_DIRECTORY
from trainyard.storage.path import StoragePath

#: KServe's default image, 23.05, has known vulnerabilities and an ONNX Runtime that is too old for the exports.
TRITON_IMAGE_TAG = "26.12-py3"

_VERSION_ANNOTATION = "trainyard/version"
#: KServe joins the name, `-predictor-` and the namespace into one DNS label, which has at most 63 characters.
_MAX_SERVICE_NAME_LENGTH = 30
_NAME_DIGEST_LENGTH = 8
#: The model loading API stays disabled. Triton then treats every directory as a model, including a volume's
#: `lost+found`, so it must tolerate load errors, and the pod's readiness depends on the published model alone.
_SERVER_SETTINGS = {
    "readinessProbe": {"httpGet": {"path": f"/v2/models/{MODEL_DIRECTORY}/ready", "port": 8080}},
    "args": ["--model-control-mode=none", "--exit-on-error=false", "--strict-readiness=false"],
}
#: The image tag and the arguments that trainyard 0.2 wrote, both of which allow remote code execution.
_LEGACY_IMAGE_TAG = "24.10-py3"
_LEGACY_ARGUMENTS_PATTERN = r"(?m)^( *)args:\s+- --model-control-mode=explicit\s+- --load-model=model *\r?\n"


def build_inference_service(location: StoragePath, version: int, previous_manifest: str = "") -> str:
    """Build the YAML of an InferenceService that serves `version` from `location`.

    `previous_manifest` is the location's existing manifest, if any.
    """
    name = _derive_service_name(location, previous_manifest)
    if location.is_local:
        hint = f"Copy these files to the root of a PersistentVolumeClaim named {name}, or change storageUri."
        uri = f"pvc://{name}/"
    else:
        hint = "The predictor's service account needs a Secret with the store's endpoint and credentials."
        uri = f"{location.canonical_path}/"  # KServe downloads by prefix, so `pets` would also match `pets-old`
    model = {
        "modelFormat": {"name": "onnx"},
        "runtime": "kserve-tritonserver",
        "runtimeVersion": TRITON_IMAGE_TAG,
        "protocolVersion": "v2",
        "storageUri": uri,
        **_SERVER_SETTINGS,
    }
    manifest = {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        # A pod downloads the files only at startup. Changing this annotation makes KServe replace the pod.
        "spec": {"predictor": {"annotations": {_VERSION_ANNOTATION: str(version)}, "model": model}},
    }
    return f"# {hint}\n{yaml.safe_dump(manifest, sort_keys=False)}"


def update_inference_service(manifest: str, version: int) -> str | None:
    """Return an edited `manifest` with the annotation of `version`, or None if it lacks that annotation.

    The unsafe defaults of trainyard 0.2 are replaced too. All other text, including comments, is unchanged.
    """
    settings = yaml.safe_dump(_SERVER_SETTINGS, sort_keys=False)
    manifest = re.sub(_LEGACY_ARGUMENTS_PATTERN, lambda match: textwrap.indent(settings, match[1]), manifest)
    manifest = manifest.replace(_LEGACY_IMAGE_TAG, TRITON_IMAGE_TAG)
    manifest, match_count = re.subn(rf"""({_VERSION_ANNOTATION}["']?\s*:\s*["']?)\d+""", rf"\g<1>{version}", manifest)
    return manifest if match_count else None


def _derive_service_name(location: StoragePath, previous_manifest: str) -> str:
    """Return the last segment of `location` as a DNS label, followed by a digest of the whole path."""
    slug = "-".join(re.findall(r"[a-z0-9]+", location.canonical_path.rpartition("/")[2].lower()))
    label = (slug if slug[:1].isalpha() else f"model-{slug}")[:_MAX_SERVICE_NAME_LENGTH].rstrip("-")
    # trainyard 0.2 appended no digest. Renaming its service would leave the clients on one that gets no updates.
    if f"metadata:\n  name: {label}\n" in previous_manifest:
        return label
    digest = hashlib.sha256(location.canonical_path.encode(errors="surrogateescape")).hexdigest()[:_NAME_DIGEST_LENGTH]
    return f"{label[: _MAX_SERVICE_NAME_LENGTH - len(digest) - 1].rstrip('-')}-{digest}"
