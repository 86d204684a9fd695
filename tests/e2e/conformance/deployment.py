"""Drives a Kubeflow deployment through the same commands that its users run."""

import functools
import json
import os
import re
import secrets
import subprocess
import textwrap
import time

from tests.fixtures.commands import start_command, wait_for_condition
from trainyard.distributed.kubernetes.api_client import POD, KubernetesClient, ResourceKind
from trainyard.distributed.kubernetes.argo_workflow import RUN_ID_LABEL
from trainyard.distributed.kubernetes.names import JOB_LABEL
from trainyard.distributed.kubernetes.object_store import DEFAULT_PIPELINE_ROOT, ObjectStoreConfig, read_launcher_config
from trainyard.distributed.kubernetes.operators import detect_operator
from trainyard.distributed.kubernetes.pods import PodSpecBuilder
from trainyard.distributed.kubernetes.remote_launcher import run_standalone_pod
from trainyard.kubeflow.client import PipelinesClient
from trainyard.kubeflow.run_monitor import list_task_attempts, select_latest_attempts
from trainyard.schemas.settings.training import LaunchSettings

EXPERIMENT = "trainyard-conformance"
THROTTLED_MODEL = "trainyard.kubeflow.conformance_model:build_throttled_model"
TIMEOUT_SECONDS = 1200
#: Requests that let several concurrent runs fit on one small node.
SMALL_POD_OVERRIDES = [
    f"pods.{step}_{request}" for step in ("prepare", "evaluate", "attack") for request in ("cpu=0.1", "memory=512Mi")
]
SMALL_WORKER_PARAMETERS = ["cpu=0.1", "memory=1Gi"]

_POD_SCRIPT_TEMPLATE = """
import json
from trainyard.storage import parse_storage_path
from trainyard.distributed.kubernetes.api_client import KubernetesClient
from trainyard.distributed.kubernetes.object_store import configure_store_access
from trainyard.schemas.settings.training import StoreSettings
store = configure_store_access(KubernetesClient(), {root!r}, StoreSettings(), None)
def run_body():
{body}
print("RESULT", json.dumps(run_body()))
"""


class KubeflowDeployment:
    def __init__(self, image, namespace, log_directory):
        self.image = image
        self.namespace = namespace
        self.log_directory = log_directory
        self.cluster = KubernetesClient(namespace)
        self.client = PipelinesClient(os.environ["KF_PIPELINES_ENDPOINT"], namespace)
        #: A random seed, which keeps this test's runs from hitting the cache entries of other tests.
        self.seed = secrets.randbelow(10**9)
        root = read_launcher_config(self.cluster).get("defaultPipelineRoot") or DEFAULT_PIPELINE_ROOT
        self.root = root.partition("?")[0].rstrip("/")
        self.scratch_uri = f"{self.root}/{EXPERIMENT}/{self.seed}"
        self._runs = []

    @functools.cached_property
    def service_account(self):
        accounts = ("pipeline-runner", "default-editor")
        return next(name for name in accounts if self.cluster.get_object(ResourceKind("ServiceAccount", "v1"), name))

    def run_kubectl(self, *arguments, manifest=None, check=True):
        command = ["kubectl", f"--namespace={self.namespace}", *map(str, arguments)]
        process = subprocess.run(command, input=manifest, capture_output=True, text=True, check=False)
        assert process.returncode == 0 or not check, process.stderr
        return process.stdout

    def run_in_pod(self, body):
        """Run the function `body` in a pod and return its value. This machine may have no access to the store."""
        code = _POD_SCRIPT_TEMPLATE.format(root=self.root, body=textwrap.indent(textwrap.dedent(body), "    "))
        settings, token = LaunchSettings(image=self.image, service_account=self.service_account), secrets.token_hex(6)
        pod_builder = PodSpecBuilder(settings, ObjectStoreConfig(None, None, None), self.namespace)
        lines = run_standalone_pod(
            self.cluster,
            pod_builder.build_standalone_pod(f"{EXPERIMENT}-{token}", token, ["-c", code]),
            TIMEOUT_SECONDS,
        )
        return json.loads(lines[-1].removeprefix("RESULT "))

    def delete_files(self, *directory_uris):
        self.run_in_pod(f"""
            for directory in map(parse_storage_path, {directory_uris!r}):
                for name in directory.list_files():
                    (directory / name).delete()
        """)

    def submit_run(self, *arguments):
        return self._start_submit_command(*arguments, f"image={self.image}", "--wait", experiment=EXPERIMENT)

    def attach_to_run(self, run_id):
        return self._start_submit_command(run_id=run_id)

    def _start_submit_command(self, *arguments, **flags):
        self._runs.append(
            run := SubmittedRun(self, self.log_directory / f"run-{len(self._runs)}.log", arguments, flags)
        )
        return run

    def list_worker_pods(self, job):
        pods = self.cluster.list_objects(POD, JOB_LABEL, job)
        return sorted(pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"])

    def wait_for_job_deletion(self, job):
        operator = detect_operator(self.cluster)
        wait_until(lambda: not self.cluster.list_objects(POD, JOB_LABEL, job) and not operator.find_jobs(job))

    def clean_up(self):
        for run in self._runs:
            run.terminate_if_running()
        self.delete_files(self.scratch_uri)


class SubmittedRun:
    """A `trainyard submit` process that follows one run."""

    def __init__(self, deployment, log_file, arguments, flags):
        self._deployment = deployment
        self._log_file = log_file
        self._log_offset = 0
        with log_file.open("w") as log:
            self._process = start_command("submit", *arguments, log=log, namespace=deployment.namespace, **flags)
        self.id = self._process.stdout.readline().strip()
        assert self.id, self.log_text

    @property
    def log_text(self):
        return self._log_file.read_text()

    def wait_for_log(self, pattern):
        """Wait for the next match of `pattern` in the log, and return the match."""

        def find_match():
            has_ended = self._process.poll() is not None
            match = re.compile(pattern, re.MULTILINE).search(self.log_text, self._log_offset)
            assert match or not has_ended, f"no {pattern!r} in:\n{self.log_text}"
            return match

        self._log_offset = (match := wait_until(find_match)).end()
        return match

    def wait_for_exit(self, exit_code):
        """Wait for the process, assert that it exits with `exit_code`, and return this run."""
        self._process.communicate(timeout=TIMEOUT_SECONDS)
        assert self._process.returncode == exit_code, self.log_text
        return self

    @property
    def attempts(self):
        return list_task_attempts(self._deployment.client.get_workflow(self.id))

    @property
    def task_states(self):
        return {attempt.task: attempt.state for attempt in select_latest_attempts(self.attempts)}

    @property
    def pods(self):
        return self._deployment.cluster.list_objects(POD, RUN_ID_LABEL, self.id)

    def get_pod_name(self, task):
        return wait_until(lambda: [attempt.pod_name for attempt in self.attempts if attempt.task == task][-1])

    def terminate(self):
        self._deployment.client.terminate_run(self.id)

    def terminate_if_running(self):
        if self._process.poll() is None:
            self.terminate()
            self._process.kill()
            self._process.communicate()


def wait_until(condition):
    return wait_for_condition(lambda: condition() or time.sleep(0.5), TIMEOUT_SECONDS)
