"""A worker's torch.distributed.elastic agent, which forks the training processes and restarts them.

The agent loads libraries and data once, so that each forked process starts immediately.
"""

import importlib
import logging
import os
import signal
import sys
import threading
from contextlib import suppress

import torch
from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.source import IndexArray, PixelArray
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.elastic.worker import run_worker
from trainyard.errors import TrainyardError
from trainyard.models.checkpoints.layout import RunIdentity
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.registry import MODEL_ZOO_PREFIXES
from trainyard.storage import is_s3_uri, parse_storage_path
from trainyard.storage.documents import RESULT_FILE
from trainyard.storage.path import StoragePath
from trainyard.training.plan import TrainingPlan

log = logging.getLogger("trainyard")

_MONITOR_INTERVAL_SECONDS = 0.02


def run_agent(config: WorkerConfig, name: str) -> int:
    """Run the training processes of the worker `name`, and return the agent's exit code.

    The code is 0 only if the run has finished, because one pod that exits with 0 marks an elastic job as succeeded.
    """
    if is_s3_uri(config.run_uri) or is_s3_uri(config.data_uri):
        from trainyard.storage.s3.client import get_client

        get_client().mark_responding()
    if (parse_storage_path(config.run_uri) / RESULT_FILE).exists():
        log.info("the run has already finished")
        return 0
    if not config.is_on_kubernetes and os.getpgid(0) == os.getpid():
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # a lost peer ends the generation, not the process
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"  # allows aborting a process group during its initialization
    for module_name in ("agent.server.api", "multiprocessing.api"):
        torch_logger = logging.getLogger(f"torch.distributed.elastic.{module_name}")
        torch_logger.setLevel(logging.ERROR)  # each logger sets its own level, and warns on every SIGTERM
        torch_logger.addFilter(_redirect_log_record)
    spec = WorkerSpec(
        role="worker",
        local_world_size=config.process_count,
        rdzv_handler=_SingleNodeRendezvous(name),
        entrypoint=run_worker,
        args=(config, name, _preload_dataset_and_libraries(config)),
        monitor_interval=_MONITOR_INTERVAL_SECONDS,
        max_restarts=sys.maxsize,  # the launcher detects a crash loop by the absence of progress
    )
    # A forked process starts immediately, because PyTorch is already imported. The process can use a GPU only if the
    # agent has never queried CUDA, which rules out `elastic_launch`.
    agent = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=os.devnull), start_method="fork")
    try:
        return 1 if agent.run(spec.role).is_failed() else 0
    except SignalException:
        return 1


class _SingleNodeRendezvous(RendezvousHandler):
    """A rendezvous with this agent as its only node. It opens no port, because the coordinator manages membership."""

    def __init__(self, worker_name: str) -> None:
        self._worker_name = worker_name

    def next_rendezvous(self) -> RendezvousInfo:
        unused_store_info = RendezvousStoreInfo("127.0.0.1", 0)
        return RendezvousInfo(HashStore(), rank=0, world_size=1, bootstrap_store_info=unused_store_info)

    def get_backend(self) -> str:
        return "single-node"

    def get_run_id(self) -> str:
        return self._worker_name

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class _PreloadedDataset(PreparedDataset):
    """A data set whose `splits` are loaded before the fork, so that all processes map the same memory."""

    def __init__(self, location: StoragePath, splits: tuple[str, ...]) -> None:
        super().__init__(location)
        self._preloaded_splits = splits
        self._preloaded_arrays = super().load_splits(*splits)

    def load_splits(self, *splits: str, limit: int | None = None) -> tuple[PixelArray, IndexArray]:
        if splits == self._preloaded_splits and not limit:
            return self._preloaded_arrays
        return super().load_splits(*splits, limit=limit)


def _preload_dataset_and_libraries(config: WorkerConfig) -> PreparedDataset | None:
    """Return the loaded data set, or None if the run streams its data or loading fails.

    After a failure the training processes repeat the loading, because only they can report an error to the launcher.
    """
    with suppress(TrainyardError):
        data_directory = parse_storage_path(config.data_uri)
        recipe = Recipe.parse_stored(RunIdentity.read(parse_storage_path(config.run_uri)).recipe)
        if config.device == "cpu" or not torch.backends.cuda.is_built():  # an import may query CUDA
            _import_libraries(recipe)
        plan = TrainingPlan(recipe, PreparedDataset(data_directory).metadata)
        return None if plan.is_streaming else _PreloadedDataset(data_directory, plan.training_splits)
    return None


def _import_libraries(recipe: Recipe) -> None:
    """Import the libraries that `recipe` needs, but no custom code: its threads would not survive a fork."""
    with suspend_gc_for_imports(), suppress(ImportError):
        if recipe.model.name.startswith(MODEL_ZOO_PREFIXES):
            importlib.import_module(recipe.model.name.partition("/")[0])
        if recipe.optimizer.custom_class_rules:
            torch.optim.SGD([torch.empty(0)])  # constructing the first torch.optim optimizer imports the compiler


def _redirect_log_record(record: logging.LogRecord) -> bool:
    """Log `record` through trainyard's logger. PyTorch's formatter imports the compiler, which delays a restart."""
    log.warning("%s", record.getMessage())
    return False


def _exit_with_launcher() -> None:
    os.read(0, 1)  # returns when the launcher's end of the pipe closes, even if the launcher was killed
    os.killpg(0, signal.SIGKILL)
