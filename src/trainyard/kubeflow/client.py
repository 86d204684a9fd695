"""The client of the Kubeflow Pipelines API server."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import kfp
import kfp_server_api
import requests
import tenacity
import urllib3

from trainyard.errors import InputError, TrainyardError
from trainyard.kubeflow.invocation import PipelineInvocation

_RETRY_TIMEOUT_SECONDS = 300
_MAX_RETRY_INTERVAL_SECONDS = 1


class PipelinesClient:
    """Wraps `kfp.Client`, retries transient failures, and raises `TrainyardError` for API errors."""

    def __init__(self, endpoint: str, namespace: str | None) -> None:
        self._namespace = namespace
        self._endpoint = (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")
        self._session = requests.Session()
        if token := os.environ.get("KF_PIPELINES_TOKEN"):
            self._session.headers["Authorization"] = f"Bearer {token}"
        with _translate_api_errors(), warnings.catch_warnings(action="ignore"):
            self._client = kfp.Client(host=self._endpoint, namespace=namespace or "kubeflow", existing_token=token)

    def submit_run(self, invocation: PipelineInvocation, experiment: str) -> str:
        """Start a run in `experiment`, and return its ID."""
        with _translate_api_errors():
            run = self._client.create_run_from_pipeline_package(
                str(invocation.pipeline_path),
                invocation.resolve_parameters(),
                experiment_name=experiment,
                namespace=self._namespace,
            )
        return run.run_id

    def terminate_run(self, run_id: str) -> None:
        _call_with_retries(lambda: self._client.terminate_run(run_id))

    def get_run_state(self, run_id: str) -> str:
        return _call_with_retries(lambda: self._client.get_run(run_id)).state or "PENDING"

    def get_workflow(self, run_id: str) -> dict[str, Any]:
        """Return the run's Argo Workflow, which KFP stores atomically with the run's state.

        This uses the v1beta1 API, because v2beta1 omits the reason why a task is pending.
        """
        details = _call_with_retries(lambda: self._send_get_request(f"apis/v1beta1/runs/{run_id}")).json()
        return json.loads(details.get("pipeline_runtime", {}).get("workflow_manifest") or "{}")

    def get_pod_log(self, run_id: str, namespace: str, pod_name: str) -> str:
        """Return the pod's log, or "" if it is unavailable. The API server and the UI serve it at different paths."""
        ui_query = {"podname": pod_name, "podnamespace": namespace, "runid": run_id}
        for path, query in [(f"apis/v1alpha1/runs/{run_id}/nodes/{pod_name}/log", None), ("k8s/pod/logs", ui_query)]:
            try:
                response = self._send_get_request(path, query)
            except requests.RequestException:
                continue
            # The UI responds to an unknown path with its HTML page.
            if not response.content.lstrip().lower().startswith(b"<!doctype"):
                return response.content.decode(errors="replace")
        return ""

    def _send_get_request(self, path: str, query: dict[str, str] | None = None) -> requests.Response:
        response = self._session.get(f"{self._endpoint}/{path}", params=query, timeout=60)
        response.raise_for_status()
        return response


def _get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status of `error`: 0 if there was no response, and None if `error` is not a network error."""
    if isinstance(error, kfp_server_api.ApiException):
        return error.status or 0
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    return 0 if isinstance(error, urllib3.exceptions.HTTPError | requests.RequestException | TimeoutError) else None


def _call_with_retries(request: Callable[[], Any]) -> Any:
    def is_transient(error: BaseException) -> bool:
        status = _get_http_status(error)
        return status is not None and (status == 0 or status >= 500)

    with _translate_api_errors():
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            stop=tenacity.stop_after_delay(_RETRY_TIMEOUT_SECONDS),
            wait=tenacity.wait_exponential(0.05, max=_MAX_RETRY_INTERVAL_SECONDS),
            reraise=True,
        )(request)


@contextmanager
def _translate_api_errors() -> Iterator[None]:
    """Convert API errors to `TrainyardError`, and redirect stdout to stderr.

    The error messages of `kfp.Client` contain response headers, and the client prints links to stdout.
    """
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if (status := _get_http_status(error)) is None:
            raise
        if not status:
            raise TrainyardError(f"Kubeflow Pipelines is unreachable: {error}") from None
        body = (error.body or error.reason) if isinstance(error, kfp_server_api.ApiException) else error
        text = body.decode(errors="replace") if isinstance(body, bytes) else str(body)
        error_class = InputError if status in (400, 401, 403, 404) else TrainyardError
        raise error_class(f"Kubeflow Pipelines returned HTTP {status}: {text[:500]}") from None
