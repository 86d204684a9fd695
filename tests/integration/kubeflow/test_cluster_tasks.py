"""Task behavior that is specific to a real KFP backend, with a real object store and a mock Kubernetes API."""

import functools
import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml
from kfp.dsl import Artifact

from tests.fakes.kubeflow.kfp_workflow import build_workflow, should_retry
from tests.fakes.kubernetes_api import simulate_step_pod
from tests.fixtures.artifacts import read_all_files
from tests.fixtures.commands import REPOSITORY_ROOT
from tests.fixtures.image_sources import make_image_names, write_files
from trainyard.distributed.kubernetes import object_store
from trainyard.distributed.kubernetes.api_client import KubernetesClient
from trainyard.distributed.kubernetes.argo_workflow import ArgoWorkflow
from trainyard.errors import InputError, TrainyardError, TransientError
from trainyard.kubeflow.preflight_task import run_preflight_task
from trainyard.kubeflow.task_cache import CacheManifest, write_cache_manifest
from trainyard.kubeflow.task_config import METADATA_KEY, TaskConfig
from trainyard.kubeflow.task_pod import TaskPod
from trainyard.kubeflow.tasks import run_task
from trainyard.runtime import process
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.pipeline import PipelineParameters
from trainyard.steps.train import Train
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StorageError
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.s3.path import S3Path

NEWER_DIGEST = f"sha256:{'2' * 64}"


@pytest.fixture
def api(tmp_path, monkeypatch):
    with simulate_step_pod(tmp_path, monkeypatch) as mock:
        yield mock


@pytest.fixture
def run_preflight(api, bucket, tmp_path, monkeypatch):
    """Return a function that runs the preflight task as on a cluster, and returns the cacheable tasks' configs."""
    monkeypatch.setattr(
        object_store, "INITIAL_AWS_VARIABLES", {name: value for name, value in os.environ.items() if "AWS_" in name}
    )

    def get_task_configs(**parameters):
        summary = SimpleNamespace(uri=f"{bucket}/pipeline/run-1/preflight/salt/summary", path=tmp_path / "summary")
        defaults = PipelineParameters(dataset="sample", recipe="sample").model_dump(exclude={"image"}) | {"recipes": []}
        outputs = run_preflight_task(summary, defaults | parameters)
        return {
            name: TaskConfig.model_validate_json(outputs[name]) for name in ("prepare", "train", "evaluate", "attack")
        }

    return get_task_configs


def list_changed_tasks(before, after):
    return [name for name in before if before[name] != after[name]]


def test_parameter_change_invalidates_only_affected_task_and_downstream_tasks(run_preflight, sample_attack):
    initial = run_preflight()
    assert list_changed_tasks(initial, run_preflight(overrides=f"attack.replay={sample_attack}")) == ["attack"]
    assert list_changed_tasks(initial, run_preflight(overrides="export.tensors=weight")) == []
    assert list_changed_tasks(initial, run_preflight(threat="l2:1")) == ["attack"]
    assert list_changed_tasks(initial, run_preflight(overrides="evaluate.limit=5")) == ["evaluate", "attack"]
    assert list_changed_tasks(initial, run_preflight(overrides="steps=5")) == ["train", "evaluate", "attack"]


def test_deleted_output_invalidates_task_and_downstream_tasks(run_preflight, bucket):
    initial = run_preflight()
    for name, config in initial.items():
        parse_storage_path(f"{bucket}/{name}/result.json").write(b"{}")
        uri = f"{bucket}/{name}"
        manifest = CacheManifest(task_config=config.model_dump_json(), output_uri=uri, files={uri: ["result.json"]})
        write_cache_manifest(config.manifest_directory, manifest)
    assert list_changed_tasks(initial, run_preflight()) == []
    parse_storage_path(f"{bucket}/train/result.json").delete()
    assert list_changed_tasks(initial, refreshed := run_preflight()) == ["train", "evaluate", "attack"]
    assert list_changed_tasks(refreshed, run_preflight()) == []
    for name in (cache_directory := parse_storage_path(f"{bucket}/pipeline/trainyard-cache")).list_files():
        (cache_directory / name).delete()
    assert list_changed_tasks(refreshed, run_preflight()) == list(initial)


def test_thresholds_and_production_size_are_checked_without_invalidating_the_cache(
    run_preflight, bucket, tmp_path, monkeypatch, capsys
):
    def upload_directory(directory, uri):
        for name, content in read_all_files(parse_storage_path(directory)).items():
            parse_storage_path(f"{uri}/{name}").write(content)

    def run_prepare_task(config, run_id):
        monkeypatch.setattr(Artifact, "path", str(tmp_path / run_id))
        output = Artifact(uri=f"{bucket}/pipeline/run-1/{run_id}/data")
        run_task("prepare", {"source": source, "store": "", "task_config": config.model_dump_json()}, out=output)
        upload_directory(tmp_path / run_id, output.uri)  # as KFP's launcher does

    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    source = str(write_files(tmp_path / "source", [*make_image_names("cat dog", 20), *make_image_names("rare", 4)]))
    run_preflight = functools.partial(run_preflight, dataset="folder", source=source, publish_to=f"{bucket}/models")
    with pytest.raises(SystemExit, match="2"):
        run_prepare_task(run_preflight(min_class_accuracy=0.5)["prepare"], "failed")
    assert "no model can meet min_class_accuracy" in capsys.readouterr().err

    initial = run_preflight(min_accuracy=0.5)
    run_prepare_task(initial["prepare"], "succeeded")
    upload_directory(REPOSITORY_ROOT / "tests/fixtures/formats/2/publish", f"{bucket}/models")
    assert list_changed_tasks(initial, run_preflight()) == []
    assert list_changed_tasks(initial, run_preflight(min_accuracy=0.9)) == []
    assert list_changed_tasks(initial, run_preflight(overrides="prepare.preferred_image_size=8")) == list(initial)
    with pytest.raises(SystemExit, match="2"):
        run_preflight(min_class_accuracy=0.5)
    assert "no model can meet min_class_accuracy" in capsys.readouterr().err

    write_files(tmp_path / "source", ["cat/new.png"])
    assert "preferred_image_size" in run_preflight()["prepare"].settings


def test_train_task_launches_job_in_store_and_links_output_artifact(
    run_preflight, sample_run, bucket, tmp_path, monkeypatch
):
    executed_steps = []

    def record_step(step):
        executed_steps.append(step)
        parse_storage_path(f"{step.out}/result.json").write(b"{}")
        return ArtifactReader.open(parse_storage_path(sample_run), TrainResult).result

    monkeypatch.setattr(Train, "compute_result", record_step)
    monkeypatch.setattr(Artifact, "path", str(tmp_path / "run"))
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # The task sets this variable, and `monkeypatch` restores it.
    parameters = {"max_workers": 2, "overrides": "steps=5"}
    configs = run_preflight(**parameters)
    task_uri = f"{bucket}/pipeline/run-1/train/salt"
    output = Artifact(uri=f"{task_uri}/run")
    arguments = {"recipe": "sample", "workers": "1", "store": "", "task_config": configs["train"].model_dump_json()}
    run_task("train", arguments, data=f"{bucket}/data", out=output)

    (step,) = executed_steps
    assert (step.on, step.image, step.namespace) == ("kubernetes", "me/ty:1", "team")
    assert (step.data, step.out) == (f"{bucket}/data", f"{task_uri}/files")
    assert (step.workers, step.set) == ("1:2", {"steps": "5"})
    link = (tmp_path / "run/run-link.json").read_bytes()
    assert json.loads(link)["location"] == step.out
    inherited_config = TaskConfig.model_validate_json(output.metadata[METADATA_KEY])
    assert inherited_config == configs["train"].model_copy(update={"settings": {}})

    parse_storage_path(f"{output.uri}/run-link.json").write(link)  # KFP's launcher uploads the output artifact.
    assert list_changed_tasks(configs, run_preflight(**parameters)) == []
    parse_storage_path(f"{step.out}/result.json").delete()
    assert list_changed_tasks(configs, run_preflight(**parameters)) == ["train", "evaluate", "attack"]


def test_repushed_image_tag_is_pulled_and_invalidates_cache(run_preflight, api, capsys):
    initial = run_preflight()
    assert api.created_objects[0]["spec"]["containers"][0]["imagePullPolicy"] == "Always"
    api.registry_digest = NEWER_DIGEST
    with pytest.raises(SystemExit, match="1"):
        run_preflight()
    assert "held an older me/ty:1" in capsys.readouterr().err
    api.step_pod["status"]["containerStatuses"][0]["imageID"] = f"docker.io/me/ty@{NEWER_DIGEST}"
    assert list_changed_tasks(initial, updated := run_preflight()) == list(initial)
    api.registry_digest = None  # The registry is unreachable.
    assert list_changed_tasks(updated, run_preflight()) == []
    assert not api.objects


def test_delayed_image_status_is_still_verified_and_hits_cache(run_preflight, api, monkeypatch):
    initial = run_preflight()
    get_current_pod, poll_counter = KubernetesClient.get_current_pod, itertools.count()

    def get_pod_with_delayed_status(cluster):
        return get_current_pod(cluster) | ({"status": {}} if next(poll_counter) < 4 else {})

    monkeypatch.setattr(KubernetesClient, "get_current_pod", get_pod_with_delayed_status)
    assert list_changed_tasks(initial, run_preflight()) == []
    assert len(api.created_objects) == 2


def test_task_rejects_installation_that_differs_from_preflight(run_preflight):
    config = run_preflight()["train"]
    TaskPod().verify_installation(config)
    with pytest.raises(TransientError, match="not the one that preflight ran on"):
        TaskPod().verify_installation(config.model_copy(update={"installation_fingerprint": "other"}))


def test_preflight_rejects_comparison_on_kfp_without_loop_outputs(run_preflight, api, capsys):
    assert run_preflight(recipes=["sample", "mlp"])
    api.step_pod["spec"]["initContainers"][0]["image"] = "mirror/kfp-launcher:2.5.0"
    assert run_preflight()
    with pytest.raises(SystemExit, match="2"):
        run_preflight(recipes=["sample", "mlp"])
    assert "needs KFP 2.14 or later, but the cluster runs 2.5" in capsys.readouterr().err


def test_preflight_rejects_unwritable_publish_destination(run_preflight, bucket, monkeypatch, capsys):
    write = S3Path.write

    def write_only_under_pipeline_root(location, content):
        if not location.key.startswith("pipeline/"):
            raise InputError(f"cannot write {location}: AccessDenied")
        write(location, content)

    monkeypatch.setattr(S3Path, "write", write_only_under_pipeline_root)
    assert run_preflight(publish_to=f"{bucket}/pipeline/models")
    with pytest.raises(SystemExit, match="2"):
        run_preflight(publish_to=f"{bucket}/models")
    assert "AccessDenied" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "is_retry_expected"),
    [
        (None, True),
        (KeyError(), True),
        (TransientError(), True),
        (StorageError(), True),
        (InputError(), False),
        (TrainyardError(), False),
    ],
)
def test_only_permanent_errors_are_not_retried(error, is_retry_expected, tmp_path, monkeypatch):
    (termination_log := tmp_path / "termination-log").touch()
    monkeypatch.setattr(process, "TERMINATION_LOG_PATH", termination_log)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    if error:
        process.write_termination_message(error, "the cause")
    workflow = build_workflow("run", ["train"])
    ArgoWorkflow(SimpleNamespace(patch_object=lambda *_: None), workflow).set_retry_policy()
    for deleted in (False, True):
        pod_result = SimpleNamespace(deleted=deleted, termination_message=termination_log.read_text())
        assert should_retry(workflow["spec"]["templates"][1]["retryStrategy"], pod_result) == is_retry_expected


@pytest.mark.parametrize(
    ("graphs_with_gate", "expected_skip_count"), [(["root"], 1), (["in-a-loop"], 0), (["root", "inner"], 0)]
)
def test_gate_is_skipped_only_if_root_graph_has_its_single_instance(graphs_with_gate, expected_skip_count):
    templates = [
        {"name": name, "dag": {"tasks": [{"name": "gate-driver" if name in graphs_with_gate else "other"}]}}
        for name in {"root", *graphs_with_gate}
    ]
    workflow = {"metadata": {"name": "run"}, "spec": {"templates": templates}}
    ArgoWorkflow(SimpleNamespace(patch_object=lambda *_: None), workflow).skip_task("gate")
    assert json.dumps(workflow).count('"when": "false"') == expected_skip_count


@pytest.mark.parametrize(
    "overrides",
    [
        "title=Bob's prepare.source=https://127.0.0.1/x?signature=SEKRET",
        "prepare.source= https://me:SEKRET@127.0.0.1/x",
        "prepare.source= https://127.0.0.1/x?signature=SEKRET",
        "prepare.source=https://127.0.0.1/x?signature=SEKRET",
    ],
)
def test_malformed_overrides_do_not_leak_credentials(overrides, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_preflight_task(SimpleNamespace(uri=str(tmp_path)), {"overrides": overrides})
    assert "SEKRET" not in capsys.readouterr().err


def test_optional_artifacts_are_accepted_without_schema_title(sample_evaluation, sample_attack, tmp_path):
    """The real driver sends no schemaTitle, so the SDK's executor instantiates the function's annotation."""
    component = yaml.safe_load((REPOSITORY_ROOT / "components/report/component.yaml").read_text())
    container = component["deploymentSpec"]["executors"]["exec-report"]["container"]

    def build_artifacts(**uris):
        return {name: {"artifacts": [{"uri": str(uri), "type": {"instanceSchema": ""}}]} for name, uri in uris.items()}

    outputs = build_artifacts(report=tmp_path / "report", page=tmp_path / "page")
    executor_input = {
        "inputs": {"artifacts": build_artifacts(evaluation=sample_evaluation, attack=sample_attack)},
        "outputs": {"artifacts": outputs, "outputFile": str(tmp_path / "output.json")},
    }
    shell, option, script, source = container["command"]
    arguments = [json.dumps(executor_input) if argument == "{{$}}" else argument for argument in container["args"]]
    subprocess.run([shell, option, script.replace("python3", sys.executable), source, *arguments], check=True)
    assert json.loads((tmp_path / "report/result.json").read_text())["robustness"]
    assert "Optional[" not in "".join(file.read_text() for file in REPOSITORY_ROOT.glob("components/*/component.py"))
