"""A fake KFP launcher, which runs in a task's pod: it downloads the inputs, runs the command and uploads the outputs.

Like the real launcher, it forwards no signals, hides the exit code, and passes no credentials to the command.
"""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

from trainyard.storage import parse_storage_path

task = json.loads(base64.b64decode(sys.argv[1]))
command_environment = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCHER_")}
os.environ.update({name.removeprefix("LAUNCHER_"): value for name, value in os.environ.items()})


def iterate_artifact_paths(direction):
    """Yield the remote and the local path of each artifact. `direction` is "inputs" or "outputs"."""
    for entry in task["executor_input"][direction]["artifacts"].values():
        for artifact in entry["artifacts"]:
            uri = artifact["uri"]
            yield parse_storage_path(uri), parse_storage_path(uri.replace("minio://", "/minio/"))


def copy_artifact(source, destination):
    if source.exists():
        destination.write(source.read())
    for name in source.list_files():
        (destination / name).write((source / name).read())


for remote_path, local_path in iterate_artifact_paths("inputs"):
    copy_artifact(remote_path, local_path)
for _, local_path in iterate_artifact_paths("outputs"):
    local_path.path.parent.mkdir(parents=True, exist_ok=True)
if subprocess.run(task["command"], env=command_environment, check=False).returncode:
    sys.exit(1)
for remote_path, local_path in iterate_artifact_paths("outputs"):
    copy_artifact(local_path, remote_path)
print("\nEXECUTOR_OUTPUT", Path(task["executor_input"]["outputs"]["outputFile"]).read_text())
