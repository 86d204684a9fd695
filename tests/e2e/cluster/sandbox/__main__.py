"""Runs a command against a real single-node Kubernetes cluster that has no external network access.

Usage: python -m tests.e2e.cluster.sandbox COMMAND...      (needs root, Debian or Ubuntu, and micromamba)

The cluster runs in separate Linux namespaces, and stops when the command exits. If the cluster cannot start, this
module prints the reason and exits with code 0 without running the command. With CI=true it exits with code 1 instead.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.cluster.sandbox import cgroups, images, tools

UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]


def find_unmet_requirement():
    """Return why the cluster cannot start on this machine, or None if it can. This downloads nothing."""
    if sys.platform != "linux":
        return "Linux is required"
    if os.geteuid() != 0:
        return "root is required"
    for program in ("apt-get", "micromamba", "openssl", "unshare"):
        if not shutil.which(program):
            return f"{program} is required, but is not on PATH"
    probe = subprocess.run([*UNSHARE_COMMAND, "--cgroup", "true"], capture_output=True, text=True, check=False)
    if probe.returncode:
        return f"creating namespaces is not permitted, as in an unprivileged container ({probe.stderr.strip()})"
    directory = next(filter(Path.exists, [tools.TOOLS_DIRECTORY, *tools.TOOLS_DIRECTORY.parents]))
    if tools.run_checked("stat", "--file-system", "--format=%T", directory).strip() == "overlayfs":
        return f"{directory} is on overlayfs, which cannot store images; set TRAINYARD_TOOLS to a volume"
    return cgroups.find_unmet_requirement()


def main(command):
    if reason := find_unmet_requirement():
        if os.environ.get("CI", "").lower() == "true":
            sys.exit(f"The test cluster cannot start, and with CI=true it may not be skipped: {reason}.")
        print(f"SKIPPED: the test cluster cannot start: {reason}.")
        return 0
    tools.install_tools()
    archives = os.pathsep.join(map(str, images.build_image_archives()))
    # The node unpacks images into the state directory, so it must not be in /tmp, which may be tmpfs or overlayfs.
    with (
        tempfile.TemporaryDirectory(prefix="node-", dir=tools.TOOLS_DIRECTORY) as state_directory,
        cgroups.create_subtree() as cgroup_prefix,
    ):
        node_command = [sys.executable, "-m", "tests.e2e.cluster.sandbox.node", state_directory, archives, *command]
        sandboxed_command = [*cgroup_prefix, *UNSHARE_COMMAND, "catatonit", "--", *node_command]
        return subprocess.run(sandboxed_command, env=tools.build_environment(), check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
