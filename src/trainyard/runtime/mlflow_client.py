"""Logs parameters, metrics and artifacts to a run on an MLflow server."""

import math
import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

_LAST_LOGGED_STEP_TAG = "trainyard.plotted"
_MAX_KEY_LENGTH = 250


class MlflowRun:
    """The newest MLflow run that has all of `lookup_tags`, or a new run called `name` if there is none.

    The values of `lookup_tags` must be digests, because they are inserted into the search filter without escaping.
    """

    def __init__(self, lookup_tags: Mapping[str, str], name: str) -> None:
        self._client = client = MlflowClient()
        experiment_id = self._get_or_create_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trainyard")
        search_filter = " and ".join(f"tags.`{tag}` = '{digest}'" for tag, digest in lookup_tags.items())
        matches = client.search_runs([experiment_id], search_filter, max_results=1, order_by=["start_time DESC"])
        run = matches[0] if matches else client.create_run(experiment_id, tags=dict(lookup_tags), run_name=name or None)
        self._run_id = run.info.run_id
        self._logged_param_keys = set(run.data.params)
        #: The last training step whose metrics the run has.
        self.last_logged_step = int(run.data.tags.get(_LAST_LOGGED_STEP_TAG, 0))

    def log_params_and_tags(self, settings: Mapping[str, object], tags: Mapping[str, str]) -> None:
        """Log `tags`, and log `settings` as parameters. Existing parameters are skipped: MLflow rejects changes."""
        values = {_sanitize_key(name): str(value) for name, value in settings.items()}
        params = [Param(key, value) for key, value in values.items() if key not in self._logged_param_keys]
        self._client.log_batch(self._run_id, params=params, tags=[RunTag(key, value) for key, value in tags.items()])
        self._logged_param_keys |= values.keys()

    def log_metric_history(self, points: Iterable[tuple[int, Mapping[str, float]]], last_step: int) -> None:
        """Log the (step, metrics) pairs in `points`, and store `last_step` as the run's `last_logged_step`."""
        metrics = [metric for step, values in points for metric in _create_metrics(values, step)]
        self._client.log_batch(self._run_id, metrics=metrics, tags=[RunTag(_LAST_LOGGED_STEP_TAG, str(last_step))])
        self.last_logged_step = last_step

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log summary metrics at step 0. Non-finite values are skipped."""
        self._client.log_batch(self._run_id, metrics=_create_metrics(metrics, step=0))

    def log_artifact(self, artifact_directory: str, name: str, content: bytes) -> None:
        """Upload `content` as the file `name` in the given artifact directory."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            file = Path(temporary_directory, name)
            file.write_bytes(content)
            self._client.log_artifact(self._run_id, str(file), artifact_directory)

    def set_terminated(self, status: str) -> None:
        self._client.set_terminated(self._run_id, status)

    def _get_or_create_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`."""
        if not self._client.get_experiment_by_name(name):
            with suppress(MlflowException):  # a concurrent step may have just created the experiment
                self._client.create_experiment(name)
        return self._client.get_experiment_by_name(name).experiment_id


def _create_metrics(values: Mapping[str, float], step: int) -> list[Metric]:
    timestamp_ms = int(time.time() * 1000)
    return [
        Metric(_sanitize_key(name), value, timestamp_ms, step) for name, value in values.items() if math.isfinite(value)
    ]


def _sanitize_key(name: str) -> str:
    """Replace the characters that MLflow rejects in a key. `name` may contain an arbitrary class name."""
    return re.sub(r"[^\w ./-]", "_", name)[:_MAX_KEY_LENGTH]
