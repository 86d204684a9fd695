"""Checks access to the object store. `trainyard doctor --image` runs this module in a pod.

Usage: python -m trainyard.kubeflow.store_probe PIPELINE_ROOT
"""

import secrets
import sys

from trainyard.distributed.kubernetes.api_client import KubernetesClient
from trainyard.distributed.kubernetes.object_store import configure_store_access
from trainyard.errors import TrainyardError
from trainyard.runtime.process import write_termination_message
from trainyard.schemas.settings.training import StoreSettings
from trainyard.storage import parse_storage_path


def probe_store(pipeline_root: str) -> None:
    """Write, read and delete an empty file under `pipeline_root`."""
    path = parse_storage_path(pipeline_root) / f"trainyard-doctor-{secrets.token_hex(8)}"
    path.write(b"")
    path.read()
    path.delete()


if __name__ == "__main__":
    try:
        configure_store_access(KubernetesClient(), sys.argv[1], StoreSettings(), workflow=None)
        probe_store(sys.argv[1])
    except TrainyardError as error:
        write_termination_message(error, str(error))
        sys.exit(error.exit_code)
