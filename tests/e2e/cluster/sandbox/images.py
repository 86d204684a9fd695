"""Builds the container images without a registry: the project's real Dockerfile, on a locally built base image."""

import shutil
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

from tests.e2e.cluster.sandbox.tools import (
    CONDA_PREFIX,
    DEBIAN_ROOT,
    LIBRARY_PATH,
    REPOSITORY_ROOT,
    TOOLS_DIRECTORY,
    install_conda_packages,
    run_checked,
    unpack_apt_packages,
)

PAUSE_IMAGE, STORE_IMAGE, TEST_IMAGE = "localhost/pause:test", "localhost/store:test", "localhost/tested:test"
TRAINYARD_IMAGE, EXAMPLE_IMAGE = "localhost/trainyard:test", "localhost/example:test"
_PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
_PYTHON_IMAGE = f"docker.io/library/python:{_PYTHON_VERSION}-slim-bookworm"
_BUILD_DIRECTORY = TOOLS_DIRECTORY / "images"
#: PyPI's PyTorch is the CUDA build of several GB, and importing an image into the node copies it four times. The base
#: image therefore has symlinks to the host's PyTorch, which the node mounts into every container.
HOST_PACKAGES_DIRECTORY, PACKAGES_MOUNT_PATH = Path(sysconfig.get_path("platlib")), "/opt/host-packages"
_LINKED_PACKAGES = ["torch", "torchgen", "functorch", "torchvision", "torchvision.libs", "nvidia"]
_SYSTEM_PACKAGES = [
    "base-passwd",
    "bash",
    "coreutils",
    "dash",
    "findutils",
    "grep",
    "libc-bin",
    "libstdc++6",
    "passwd",
    "sed",
]
_UNUSED_DIRECTORIES = ["include", "share/doc", "share/man"]


def _run_buildah(subcommand, *arguments):
    # The private mounts are needed because buildah stores state at fixed paths, and re-executes itself with an empty
    # environment. They would hide resolv.conf if it is a symlink into /run, as on Ubuntu, so the script recreates it.
    script = f"""
        resolver=$(realpath -m /etc/resolv.conf) servers=$(cat /etc/resolv.conf || true)
        for folder in /var/lib /var/cache /run; do mount -t tmpfs none $folder; done
        case $resolver in /run/*) mkdir -p "$(dirname $resolver)"; echo "$servers" > $resolver; esac
        mount -t overlay none -o lowerdir=/{LIBRARY_PATH}:{DEBIAN_ROOT / LIBRARY_PATH} /{LIBRARY_PATH}
        exec buildah --root {_BUILD_DIRECTORY}/storage --runroot {_BUILD_DIRECTORY}/run --storage-driver overlay \
            --registries-conf {_BUILD_DIRECTORY}/registries.conf "$@"
    """
    return run_checked(
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        "sh",
        subcommand,
        f"--signature-policy={_BUILD_DIRECTORY}/policy.json",
        *arguments,
    )


def _build_image(tag, context, *options):
    print(f"building {tag}", flush=True)
    # By default, recent versions of buildah raise these ulimits, which even root may not be permitted to do.
    isolation_options = ["--isolation=chroot", "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
    _run_buildah("build", "--pull-never", "--network=host", *isolation_options, f"--tag={tag}", *options, context)


def _build_scratch_image(tag, instruction, populate_root, cache_key=""):
    """Build `tag` from the files that `populate_root` writes, unless it was already built with `cache_key`."""
    context = _BUILD_DIRECTORY / "contexts" / tag.rpartition("/")[2].replace(":", "-")
    marker = context / f"built{cache_key}"
    if marker.exists():
        return
    shutil.rmtree(context, ignore_errors=True)
    (context / "root").mkdir(parents=True)
    populate_root(context / "root")
    (context / "Dockerfile").write_text(f"FROM scratch\nCOPY root /\n{instruction}\n")
    _build_image(tag, context)
    shutil.rmtree(context / "root")
    marker.touch()


def _populate_python_root(root):
    unpack_apt_packages(root, _SYSTEM_PACKAGES, "--option=Dir::State::status=/dev/null")  # includes all dependencies
    # Create the files that the packages' maintainer scripts would have created.
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for name, mode in {"home": 0o755, "root": 0o700, "tmp": 0o1777}.items():
        (root / name).mkdir(exist_ok=True)
        (root / name).chmod(mode)
    prefix = root / "usr/local"  # the prefix of Python in the official image
    install_conda_packages(prefix, [f"python={_PYTHON_VERSION}", "python-gil", "pip"], "--relocate-prefix=/usr/local")
    run_checked("rm", "-rf", *(path for pattern in _UNUSED_DIRECTORIES for path in prefix.glob(pattern)))
    # COPY rounds modification times, which invalidates timestamp-based bytecode. Every pod would then recompile it.
    compileall_arguments = [
        "-m",
        "compileall",
        "-f",
        "-q",
        "-j0",
        "--invalidation-mode=unchecked-hash",
        "-s",
        root,
        "-p",
        "/",
    ]
    library_directory = prefix / f"lib/python{_PYTHON_VERSION}"
    run_checked(prefix / "bin/python", *compileall_arguments, "-x", "/(test|tests|idlelib)/", library_directory)
    for name in _LINKED_PACKAGES:
        (library_directory / "site-packages" / name).symlink_to(f"{PACKAGES_MOUNT_PATH}/{name}")
    for name in _get_torch_metadata_directories():
        shutil.copytree(HOST_PACKAGES_DIRECTORY / name, library_directory / "site-packages" / name)


def _get_torch_metadata_directories():
    return [f"{name}-{distribution(name).version}.dist-info" for name in ("torch", "torchvision")]


def _populate_minio_root(root):
    (root / "bin").mkdir()
    for program in (CONDA_PREFIX / "bin/minio", DEBIAN_ROOT / "bin/busybox"):
        shutil.copy(program, root / "bin")
    for name in ("sh", "mkdir"):
        (root / "bin" / name).symlink_to("busybox")


def _prepare_installer_options():
    """Return build options that mount the host's CA certificates for pip and uv, without adding them to the image."""
    certificates = "/etc/ssl/certs/ca-certificates.crt"
    (config_directory := _BUILD_DIRECTORY / "installers").mkdir(exist_ok=True)
    (config_directory / "pip.conf").write_text(f"[global]\ncert = {certificates}\ntimeout = 180\n")
    (config_directory / "uv.toml").write_text("system-certs = true\n")
    return [
        f"--volume={config_directory}:/etc/xdg/pip:ro",
        f"--volume={config_directory}:/etc/uv:ro",
        f"--volume={certificates}:{certificates}:ro",
        "--build-arg=TORCH=--no-index -r /tmp/torch-cpu.txt",  # uv finds the pinned versions in the base image
    ]


def build_image_archives():
    """Build all images, and return the paths of the archives that containerd must import."""
    _BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (_BUILD_DIRECTORY / "registries.conf").write_text("")
    (_BUILD_DIRECTORY / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    _build_scratch_image(
        PAUSE_IMAGE,
        'ENTRYPOINT ["/catatonit", "-P"]',
        lambda root: shutil.copy(DEBIAN_ROOT / "usr/bin/catatonit", root),
    )
    _build_scratch_image(STORE_IMAGE, "ENV PATH=/bin", _populate_minio_root)
    env_instruction = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8"
    _build_scratch_image(
        _PYTHON_IMAGE, env_instruction, _populate_python_root, cache_key="-".join(_get_torch_metadata_directories())
    )
    # Buildah cannot mount a stage that it took from its cache, so rebuild all stages if a step that mounts uv changed.
    install_inputs = "".join(
        path.read_text() for path in sorted((REPOSITORY_ROOT / "images").iterdir()) if path.is_file()
    )
    marker = _BUILD_DIRECTORY / "install-inputs"
    is_cache_usable = marker.exists() and marker.read_text() == install_inputs
    _build_image(
        TRAINYARD_IMAGE,
        REPOSITORY_ROOT,
        "--layers",
        f"--no-cache={not is_cache_usable}",
        "--target=cpu",
        f"--file={REPOSITORY_ROOT}/images/Dockerfile",
        *_prepare_installer_options(),
    )
    marker.write_text(install_inputs)
    _build_image(
        EXAMPLE_IMAGE, REPOSITORY_ROOT / "images/example", "--layers", f"--build-arg=TRAINYARD={TRAINYARD_IMAGE}"
    )
    _build_image(
        TEST_IMAGE,
        REPOSITORY_ROOT / "tests",
        "--layers",
        f"--file={REPOSITORY_ROOT}/tests/e2e/cluster/Dockerfile",
        f"--build-arg=BASE={EXAMPLE_IMAGE}",
    )
    archives = {
        tag: _BUILD_DIRECTORY / f"{index}.tar" for index, tag in enumerate([PAUSE_IMAGE, STORE_IMAGE, TEST_IMAGE])
    }
    for tag, archive in archives.items():
        archive.unlink(missing_ok=True)
        _run_buildah("push", tag, f"docker-archive:{archive}:{tag}")
    return list(archives.values())
