"""Digests of content that can change under an unchanged name. KFP's cache keys cover only the names."""

import hashlib
import site
from collections.abc import Iterable
from pathlib import Path

from trainyard.data.file_tree import list_sidecar_label_paths
from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import resolve_run_link
from trainyard.models.custom_code import compute_code_cache_key
from trainyard.schemas.settings.prepare import CUSTOM_DATASETS, TABLE_SUFFIXES, PrepareSettings
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.model_repository import resolve_current_version
from trainyard.storage.uri import RedactedUri


def fingerprint_installation(networks: Iterable[str] = ()) -> str:
    """Hash trainyard's files, the versions of the installed libraries, and the source code of `networks`."""
    # The directory names contain the versions, and listing them is much faster than reading each package's metadata.
    libraries = sorted(
        path.name for directory in site.getsitepackages() for path in Path(directory).glob("*.dist-info")
    )
    package_hash = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            package_hash.update(file.name.encode() + file.read_bytes())
    return compute_json_digest([libraries, package_hash.hexdigest(), list(map(compute_code_cache_key, networks))])


def fingerprint_data_sources(settings: PrepareSettings) -> list[str | None]:
    """Fingerprint every file that the prepare step reads. Raises `InputError` only if all sources are missing."""
    digests: list[str | None] = []
    for source in settings.source:
        try:
            digests.append(fingerprint_reference(str(source)))
        except InputError:
            if source == settings.source[-1] and not digests:
                raise
    if settings.dataset in CUSTOM_DATASETS:
        path = parse_storage_path(settings.source[0])
        digests += [file.get_change_token() for file in list_sidecar_label_paths(path)]
        if path.name.lower().endswith(TABLE_SUFFIXES) and path.exists():
            digests.append(fingerprint_reference(str(path.parent)))  # The images are next to the label table.
    # `labels` and `classes` may be relative to the source. The change token of such a path is None.
    label_files = filter(None, (*settings.labels, settings.classes))
    return digests + [parse_storage_path(file).get_change_token() for file in label_files]


def fingerprint_reference(reference: str) -> str:
    """Fingerprint a file, a directory or `package.module:function`. Raises `InputError` if it does not exist."""
    if is_custom_reference(reference):
        return compute_code_cache_key(reference)
    if RedactedUri.parse(reference).is_http:
        return ""  # A download is verified against a fixed digest, so its content cannot change.
    path = resolve_current_version(parse_storage_path(reference))
    if not (change_tokens := path.get_change_token() or resolve_run_link(path).list_files()):
        raise InputError(f"{reference} does not exist, or is empty")
    return compute_json_digest(change_tokens)
