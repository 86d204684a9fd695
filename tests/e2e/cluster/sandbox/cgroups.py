"""Creates a cgroup subtree for the node, and mounts it so that kubelet sees it as the root of the hierarchy."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.cluster.sandbox.tools import retry_until_success, run_checked

_CGROUP_ROOT = Path("/sys/fs/cgroup")
#: The cgroup v2 controllers that kubelet and runc need.
_REQUIRED_CONTROLLERS = {"cpu", "cpuset", "memory", "pids"}
_JOIN_CGROUP_SCRIPT = 'echo 0 > "$0/cgroup.procs" && exec "$@"'
# On cgroup v2, a cgroup that delegates controllers must not contain processes. A cgroup namespace is rooted at the
# cgroup of the process that creates it, so the script moves into the child cgroup `daemons` only after `unshare`.
_UNSHARE_V2_SCRIPT = f"""
    daemons={_CGROUP_ROOT}$(sed -n 's/^0:://p' /proc/self/cgroup)/daemons
    mkdir "$daemons" && exec unshare --cgroup sh -c '{_JOIN_CGROUP_SCRIPT}' "$daemons" "$@"
"""


def _is_v2():
    return (_CGROUP_ROOT / "cgroup.controllers").exists()


def _has_systemd():
    return Path("/run/systemd/system").is_dir()


def _read_process_cgroups():
    """Return this process's cgroup in each hierarchy, by the hierarchy's controllers. The key for v2 is empty."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path.lstrip("/") for _, controllers, path in lines}


def _get_v1_mount_point(controllers):
    return _CGROUP_ROOT / (controllers.removeprefix("name=") or "unified")


def _find_parent_cgroups():
    """Return the parents for the node's cgroups: the closest to this process's cgroups, whose limits then apply."""
    if not _is_v2():
        mounted_cgroups = {
            name: path for name, path in _read_process_cgroups().items() if _get_v1_mount_point(name).is_dir()
        }
        return [_get_v1_mount_point(name) / path for name, path in mounted_cgroups.items()]
    current_cgroup = Path(_read_process_cgroups()[""])
    ancestors = (_CGROUP_ROOT / path for path in [current_cgroup, *current_cgroup.parents])
    return [
        directory for directory in ancestors if not _find_missing_controllers(directory / "cgroup.subtree_control")
    ][:1]


def _find_missing_controllers(file):
    return sorted(_REQUIRED_CONTROLLERS.difference(file.read_text().split()))


def find_unmet_requirement():
    """Return why the node's cgroups cannot be created, or None if they can."""
    if _is_v2():
        if missing_controllers := _find_missing_controllers(_CGROUP_ROOT / "cgroup.controllers"):
            return f"these cgroup v2 controllers are not available here: {', '.join(missing_controllers)}"
        if _has_systemd():
            return None
        if not _find_parent_cgroups():
            return f"no cgroup above this process delegates all of {', '.join(sorted(_REQUIRED_CONTROLLERS))}"
    elif not _find_parent_cgroups():
        return f"no cgroups are mounted at {_CGROUP_ROOT}"
    read_only_parents = (parent for parent in _find_parent_cgroups() if not os.access(parent, os.W_OK))
    return next((f"{parent} is not writable, as in an unprivileged container" for parent in read_only_parents), None)


@contextmanager
def create_subtree():
    """Yield a command prefix that runs a command in new cgroups, and in a cgroup namespace rooted at them."""
    unshare_command = ["sh", "-c", _UNSHARE_V2_SCRIPT, "sh"] if _is_v2() else ["unshare", "--cgroup"]
    if _is_v2() and _has_systemd():  # systemd manages the hierarchy, and removes the scope after its last process
        yield ["systemd-run", "--quiet", "--scope", "--collect", "--property=Delegate=yes", *unshare_command]
        return
    children = []
    try:
        for parent in _find_parent_cgroups():
            (child := parent / f"trainyard-test-{os.getpid()}").mkdir()
            children.append(child)
            if not _is_v2():  # on v1, a new cpuset is empty and accepts no process
                for cpuset_file in filter(Path.exists, [parent / "cpuset.cpus", parent / "cpuset.mems"]):
                    (child / cpuset_file.name).write_text(cpuset_file.read_text())
        yield [
            *(argument for child in children for argument in ("sh", "-c", _JOIN_CGROUP_SCRIPT, str(child))),
            *unshare_command,
        ]
    finally:
        for child in children:  # a cgroup cannot be deleted until its last process has exited
            assert retry_until_success("find", child, "-depth", "-type", "d", "-delete", timeout_seconds=60), (
                f"{child} is still in use"
            )


def mount_sysfs_and_cgroups():
    """Inside the node's namespaces, replace /sys with a read-only mount that exposes only the node's cgroups."""
    is_v2, hierarchies = _is_v2(), [name for name in _read_process_cgroups() if _get_v1_mount_point(name).is_dir()]
    run_checked("mount", "-t", "sysfs", "-o", "ro", "none", "/sys")
    if is_v2:
        run_checked("mount", "-t", "cgroup2", "none", _CGROUP_ROOT)
        (_CGROUP_ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in _REQUIRED_CONTROLLERS))
        return
    run_checked("mount", "-t", "tmpfs", "none", _CGROUP_ROOT)
    for name in hierarchies:
        _get_v1_mount_point(name).mkdir()
        options = f"none,{name}" if name.startswith("name=") else name
        run_checked(
            "mount",
            *(["-t", "cgroup", "-o", options] if name else ["-t", "cgroup2"]),
            "none",
            _get_v1_mount_point(name),
        )
