"""The entry point of a worker, which runs its agent.

Usage: python -m trainyard.distributed.elastic.entrypoint WORKER_CONFIG_JSON [WORKER_NAME]
"""

import os
import sys

from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes.names import POD_NAME_VARIABLE
from trainyard.runtime.process import mark_standalone_process, suspend_gc_for_imports
from trainyard.runtime.progress import configure_logging

if __name__ == "__main__":
    mark_standalone_process()
    configure_logging()
    with suspend_gc_for_imports():
        from trainyard.distributed.elastic.worker_agent import run_agent
    worker_name = sys.argv[2] if sys.argv[2:] else os.environ.get(POD_NAME_VARIABLE, "worker")
    sys.exit(run_agent(WorkerConfig.model_validate_json(sys.argv[1]), worker_name))
