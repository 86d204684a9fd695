"""Unpacks the cluster's binaries into `TOOLS_DIRECTORY`. No package is installed on the host, and no daemon starts."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

# Not imported from tests.fixtures.commands, which would import PyTorch twice more before the tests start.
REPOSITORY_ROOT = Path(__file__).parents[4]
TOOLS_DIRECTORY = Path(os.environ.get("TRAINYARD_TOOLS", REPOSITORY_ROOT / ".tools")) / "cluster"
CONDA_PREFIX, DEBIAN_ROOT = TOOLS_DIRECTORY / "conda", TOOLS_DIRECTORY / "debian"
LIBRARY_PATH = f"usr/lib/{os.uname().machine}-linux-gnu"

_CONDA_PACKAGES = [
    "etcd",
    "coredns",
    "minio-server",
    *(f"kubernetes-{component}=1.34" for component in ("server", "node", "client")),
]
_DEBIAN_PACKAGES = [
    "buildah",
    "busybox-static",
    "catatonit",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "iproute2",
    "iptables",
    "runc",
]


def build_environment():
    directories = [
        CONDA_PREFIX / "bin",
        TOOLS_DIRECTORY / "links",
        *(DEBIAN_ROOT / name for name in ("usr/bin", "usr/sbin", "bin", "sbin")),
    ]
    return os.environ | {
        "PATH": os.pathsep.join([*map(str, directories), os.environ["PATH"], "/usr/sbin", "/sbin"]),
        "LD_LIBRARY_PATH": f"{DEBIAN_ROOT / LIBRARY_PATH}:{DEBIAN_ROOT / LIBRARY_PATH.removeprefix('usr/')}",
        "XTABLES_LIBDIR": str(DEBIAN_ROOT / LIBRARY_PATH / "xtables"),
        "CONTAINERS_HELPER_BINARY_DIR": str(TOOLS_DIRECTORY / "links"),
    }


def run_checked(*command, **options):
    """Run `command` with the cluster's binaries on PATH, assert that it succeeds, and return its stdout."""
    completed = subprocess.run(
        list(map(str, command)), env=build_environment(), capture_output=True, text=True, check=False, **options
    )
    assert completed.returncode == 0, f"{command} failed:\n{completed.stdout[-3000:]}{completed.stderr[-3000:]}"
    return completed.stdout


def retry_until_success(*command, timeout_seconds):
    """Retry `command` until it succeeds or `timeout_seconds` has elapsed, and return whether it succeeded."""
    deadline = time.monotonic() + timeout_seconds
    while subprocess.run(command, env=build_environment(), capture_output=True, check=False).returncode:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.3)
    return True


def install_conda_packages(prefix, packages, *options):
    channel_options = ["--override-channels", "--channel", "conda-forge"]
    run_checked("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel_options, *options, *packages)


def unpack_apt_packages(root, packages, *options):
    """Unpack `packages` of the host's distribution into `root`, with the dependencies that apt would install."""
    simulation_output = run_checked("apt-get", "install", "--simulate", "--no-install-recommends", *options, *packages)
    missing_packages = set(re.findall(r"^Inst (\S+) \(", simulation_output, re.MULTILINE))  # new packages, not upgrades
    # Depending on the distribution's release, a package installs into /bin or /usr/bin.
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory() as download_directory:
        run_checked("apt-get", "download", *missing_packages.union(packages), cwd=download_directory)
        unpack_script = 'dpkg --fsys-tarfile "$0" | tar --extract --keep-directory-symlink --directory "$1"'
        for package in Path(download_directory).glob("*.deb"):
            run_checked("bash", "-o", "pipefail", "-c", unpack_script, package, root)


def install_tools():
    if (TOOLS_DIRECTORY / "installed").exists():
        return
    print("downloading the cluster's binaries", flush=True)
    shutil.rmtree(TOOLS_DIRECTORY, ignore_errors=True)
    (TOOLS_DIRECTORY / "links").mkdir(parents=True)
    install_conda_packages(CONDA_PREFIX, _CONDA_PACKAGES)
    run_checked("apt-get", "update")
    unpack_apt_packages(DEBIAN_ROOT, _DEBIAN_PACKAGES)
    for name in (f"{family}tables{action}" for family in ("ip", "ip6") for action in ("", "-save", "-restore")):
        (TOOLS_DIRECTORY / "links" / name).symlink_to(DEBIAN_ROOT / "usr/sbin/xtables-nft-multi")
    # Recent versions of buildah require netavark to exist, although a build on the host's network never runs it.
    (TOOLS_DIRECTORY / "links/netavark").symlink_to("/bin/false")
    (TOOLS_DIRECTORY / "installed").touch()
