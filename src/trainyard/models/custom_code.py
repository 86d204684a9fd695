"""Imports and hashes the custom code that a `package.module:function` reference names.

The hashed files depend only on the file system, so every process computes the same digests. See "What counts as your
code" in docs/networks.md. Preflight imports this module, so it must not import PyTorch.
"""

import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import site
import struct
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.results.model import PACKAGE_DIGEST_KEY, SourceDigests
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage.documents import RESULT_FILE, compute_json_digest
from trainyard.storage.ownership import LEASE_FILE
from trainyard.storage.redaction import mask_secrets

MAX_SOURCE_FILE_COUNT = 10_000
MAX_SOURCE_BYTES = 256 * 2**20

_SOURCE_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
#: A directory that contains one of these entries is a virtual environment or a trainyard output.
_EXCLUDED_DIRECTORY_MARKERS = ("pyvenv.cfg", "conda-meta", LEASE_FILE)
_QUOTED_PATH = re.compile(r"""["']([^"'\n]+\.\w+)["']""")

#: The digest of each custom module's file at import time, or None if the file changed before it was first hashed.
_import_time_digests: WeakKeyDictionary[ModuleType, str | None] = WeakKeyDictionary()


def import_callable(reference: str) -> Callable[..., object]:
    """Import the object that `reference` names, from the installed packages or the working directory."""
    _add_working_directory_to_path()
    try:
        function = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {reference} from {Path.cwd()} or the installed packages: {error}") from None
    _record_imported_modules(_find_code_root(reference).list_source_files())
    return function


def call_factory(reference: str, options: Mapping[str, Any], **optional_arguments: object) -> object:
    """Call the function `reference` with all `options`, and with the `optional_arguments` that it declares."""
    function = import_callable(reference)
    try:
        signature = inspect.signature(function)
        arguments = {name: value for name, value in optional_arguments.items() if name in signature.parameters}
        arguments.update(options)
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call {reference}: {error}") from None
    try:
        result = function(**arguments)
    except Exception as error:
        details = "".join(traceback.format_exception(error))
        if (masked_details := mask_secrets(details, options)) == details:
            raise
        raise TrainyardError(f"{reference} failed:\n{masked_details.rstrip()}") from None
    _record_imported_modules(_find_code_root(reference).list_source_files())  # the function body may import modules
    return result


def parse_option_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """Parse each string in `options` as JSON where possible, because custom options have no declared types."""
    return {key: _parse_option_value(value) for key, value in options.items()}


def _parse_option_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_option_value(item) for item in value]
    if isinstance(value, dict):
        return parse_option_values(value)
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def hash_source_files(reference: str) -> SourceDigests:
    """Return the digests that identify the code of `reference`, for comparison with `find_changed_sources`.

    The result is empty if `reference` is not custom code. An installed distribution has only the package digest.

    Raises:
        InputError: The module does not exist, the source files exceed `MAX_SOURCE_FILE_COUNT` or `MAX_SOURCE_BYTES`,
            or a source file changed after this process imported it.
    """
    if not is_custom_reference(reference):
        return {}
    root = _find_code_root(reference)
    files = root.list_source_files()
    file_digests = {} if root.is_installed else _hash_files_within_limits(reference, files)
    package_digest = root.compute_package_digest()
    if stale_files := _find_stale_files(files):
        raise InputError(
            f"the code of {reference} has changed since this process imported it ({', '.join(stale_files)}), "
            "so the old version is still loaded. Restart the Python interpreter or the notebook kernel"
        )
    return {PACKAGE_DIGEST_KEY: package_digest, **file_digests}


def compute_code_cache_key(reference: str) -> str:
    """Return a cache key for results that depend on `reference`.

    Besides the source files, the key covers data that the function may load, such as weights: every file in its
    package, and every file whose path is a string literal in its module.
    """
    root = _find_code_root(reference)
    if root.is_installed:
        return root.compute_package_digest()
    source_files = root.list_source_files()
    source_digests = _hash_files_within_limits(reference, source_files)
    module_path = reference.partition(":")[0].replace(".", "/")
    module_file = source_files.get(f"{module_path}/__init__.py") or source_files.get(f"{module_path}.py")
    referenced_files = _find_referenced_files(module_file) if module_file else {}
    package_files = {
        file.relative_to(directory).as_posix(): file
        for directory in root.package_directories
        for file in _walk_files(directory)
    }
    return compute_json_digest([source_digests, _hash_files(referenced_files), _hash_files(package_files)])


@dataclass(frozen=True)
class _CodeRoot:
    """The top-level package or module of a reference."""

    name: str
    file: Path | None  # None for a namespace package, and for `__main__` in a notebook
    package_directories: tuple[Path, ...] = ()  # empty for a module outside any package

    @property
    def is_installed(self) -> bool:
        """Whether the code belongs to the standard library or to a non-editable installed distribution."""
        site_directories = [*site.getsitepackages(), site.getusersitepackages()]
        paths = [self.file] if self.file else self.package_directories
        return any(
            "site-packages" in path.parts
            or path.parent == Path(os.__file__).parent
            or any(map(path.is_relative_to, site_directories))
            for path in paths
        )

    def list_source_files(self) -> dict[str, Path]:
        """Return the source files by their path relative to the import root, which survives a move of the code."""
        files: dict[str, Path] = {}
        packages = [(self.name, directory) for directory in self.package_directories]
        if self.file and not packages:
            # Settings files beside a standalone module are indistinguishable from labels, results and recipes.
            for path in [] if self.is_installed else _list_directory(self.file.parent):
                if path.suffix == ".py" and path.is_file() and path != self.file:
                    files[path.name] = path
                elif _is_regular_package(path) and not _is_excluded_directory(path):
                    packages.append((path.name, path))
            files[f"{self.name}.py"] = self.file
        for package_name, directory in packages:
            for file in _walk_files(directory):
                if file.suffix in _SOURCE_SUFFIXES:
                    files.setdefault(f"{package_name}/{file.relative_to(directory).as_posix()}", file)
        return files

    def compute_package_digest(self) -> str:
        """Return one digest of all Python files. Stored outputs contain this digest, so its definition is fixed."""
        files = sorted(file for path in self.package_directories for file in path.rglob("*.py") if file.is_file())
        digest = hashlib.sha256()
        for file in files or filter(None, [self.file]):
            digest.update(file.name.encode() + file.read_bytes())
        return digest.hexdigest()


def _add_working_directory_to_path() -> None:
    """Make the installed `trainyard` command find modules in the working directory, as `python -m` does."""
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    importlib.invalidate_caches()


def _find_code_root(reference: str) -> _CodeRoot:
    """Locate the top-level package or module of `reference` without importing it."""
    _add_working_directory_to_path()
    name = reference.partition(":")[0].partition(".")[0]
    if name == "__main__":
        script = getattr(sys.modules[name], "__file__", None)
        return _CodeRoot(name, Path(script) if script and Path(script).is_file() else None)
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            file = Path(spec.origin) if spec.origin and Path(spec.origin).is_file() else None
            return _CodeRoot(name, file, tuple(map(Path, spec.submodule_search_locations or ())))
    raise InputError(f"there is no module named {name!r} in {Path.cwd()} or among the installed packages")


def _is_regular_package(path: Path) -> bool:
    return os.access(path / "__init__.py", os.R_OK)


def _is_excluded_directory(directory: Path) -> bool:
    return directory.name == "__pycache__" or any(
        os.access(directory / marker, os.F_OK) for marker in _EXCLUDED_DIRECTORY_MARKERS
    )


def _list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except hidden ones and the files of a trainyard output written into it."""
    output_names: set[str] = set()
    if os.access(directory / LEASE_FILE, os.F_OK):
        with suppress(OSError, ValueError, KeyError, TypeError):
            output_names = {RESULT_FILE, *json.loads((directory / RESULT_FILE).read_bytes())["files"]}
    with suppress(PermissionError, FileNotFoundError):
        return sorted(path for path in directory.iterdir() if path.name[0] != "." and path.name not in output_names)
    return []


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below `directory`. A symlink to a directory is followed only if it leads to a package."""
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for path in _list_directory(directory):
        if path.is_file():
            yield path
        elif (
            path.is_dir() and not _is_excluded_directory(path) and (not path.is_symlink() or _is_regular_package(path))
        ):
            yield from _walk_files(path, (*ancestors, resolved_directory))


def _find_referenced_files(module_file: Path) -> dict[str, Path]:
    """Return the files whose path, relative to `module_file` or the working directory, is quoted in `module_file`."""
    files: dict[str, Path] = {}
    for literal in _QUOTED_PATH.findall(module_file.read_text("utf-8", errors="replace")):
        for file in (module_file.parent / literal, Path(literal)):
            with suppress(OSError, ValueError):  # most string literals are not valid paths
                if file.is_file() and not (file.parent / LEASE_FILE).exists():
                    files.setdefault(literal, file)
    return files


def _hash_files_within_limits(reference: str, files: Mapping[str, Path]) -> dict[str, str]:
    sizes = {name: file.stat().st_size for name, file in files.items()}
    total_bytes = sum(sizes.values())
    if len(files) > MAX_SOURCE_FILE_COUNT or total_bytes > MAX_SOURCE_BYTES:
        largest_file = files[max(sizes, key=sizes.__getitem__)]
        raise InputError(
            f"the code of {reference} has {len(files):,} Python and settings files of {total_bytes / 2**20:,.0f} MiB, "
            f"which exceeds the limit of {MAX_SOURCE_FILE_COUNT:,} files or {MAX_SOURCE_BYTES // 2**20} MiB. "
            f"Move data and unrelated code to another directory; the largest file is {largest_file}"
        )
    return _hash_files(files)


def _hash_files(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: _hash_file(file) for name, file in sorted(files.items())}


def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _find_imported_modules(files: Mapping[str, Path]) -> Iterator[tuple[str, ModuleType]]:
    """Yield each module that was imported from one of `files`, with that file's key in `files`."""
    names_by_path = {os.path.normpath(file): name for name, file in files.items()}
    for module_name, module in list(sys.modules.items()):
        # `vars` bypasses the `__getattr__` of lazily loaded modules.
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        name = names_by_path.get(os.path.normpath(path)) if isinstance(path, str) else None
        # The running script is imported code only if the reference names `__main__`.
        if name and (module_name not in ("__main__", "__mp_main__") or name == "__main__.py"):
            yield name, module


def _record_imported_modules(files: Mapping[str, Path]) -> None:
    """Add the newly imported modules among `files` to `_import_time_digests`."""
    for name, module in _find_imported_modules(files):
        if module not in _import_time_digests:
            is_stale = _is_source_newer_than_bytecode(module, files[name])
            _import_time_digests[module] = None if is_stale else _hash_file(files[name])


def _find_stale_files(files: Mapping[str, Path]) -> list[str]:
    """Return the keys of the `files` that changed after this process imported them."""
    _record_imported_modules(files)
    modules = _find_imported_modules(files)
    return sorted({name for name, module in modules if _import_time_digests.get(module) != _hash_file(files[name])})


def _is_source_newer_than_bytecode(module: ModuleType, source_file: Path) -> bool:
    """Detect an edit between the caller's import of `module` and trainyard's first use of it.

    An import stores the source's modification time and size in the .pyc header (PEP 552). The header is evidence
    only if the import was able to write it.
    """
    spec = module.__spec__
    if not (spec and spec.cached and type(spec.loader) is SourceFileLoader):
        return False
    if sys.dont_write_bytecode or not os.access(Path(spec.cached).parent, os.W_OK):
        return False
    try:
        flags, modification_time, size = struct.unpack_from("<4xIII", Path(spec.cached).read_bytes())
    except (OSError, struct.error):
        return False
    status = source_file.stat()
    is_timestamp_based = flags == 0
    return is_timestamp_based and (modification_time, size) != (int(status.st_mtime) % 2**32, status.st_size % 2**32)
