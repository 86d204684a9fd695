"""Conformance tests of a Kubeflow deployment (`make test-kubeflow`). They are independent and can run in parallel."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml
from kfp import compiler, components, dsl, kubernetes

from tests.e2e.conformance.deployment import (
    EXPERIMENT,
    SMALL_POD_OVERRIDES,
    SMALL_WORKER_PARAMETERS,
    THROTTLED_MODEL,
    wait_until,
)
from tests.fixtures.commands import REPOSITORY_ROOT, run_command_in_subprocess
from trainyard.distributed.kubernetes.api_client import WORKFLOW
from trainyard.distributed.kubernetes.names import LAUNCHER_ROLE, ROLE_LABEL

QUICK_TRAINING_ARGUMENTS = ["recipe=mlp", "steps=20", "batch_size=8", *SMALL_WORKER_PARAMETERS]
QUICK_ATTACK_OVERRIDES = ["attack.attack=fgsm", "attack.limit=8"]
CACHED_STEPS = ("prepare", "train", "evaluate", "attack", "export")

WRITE_IMAGES_SCRIPT = """
    import io, numpy, PIL.Image
    for index in range({start}, {stop}):
        pixels = numpy.random.default_rng([{seed}, index]).integers(0, 128, (16, 16, 3), "uint8")
        file = io.BytesIO()
        PIL.Image.fromarray(pixels + 127 * (index % 2)).save(file, "PNG")
        parse_storage_path(f"{directory}/{{['dark', 'light'][index % 2]}}/{{index}}.png").write(file.getvalue())
"""
KILL_EXECUTOR_SCRIPT = """
import os, pathlib
for file in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    if file.read_bytes().split(b"\\0")[1:3] == [b"-m", b"kfp.dsl.executor_main"]:
        os.kill(int(file.parent.name), 9)
"""


def test_run_survives_worker_and_task_failures_and_resumes_after_termination(kubeflow):
    throttle_file = f"{kubeflow.scratch_uri}/throttle"
    kubeflow.run_in_pod(f"parse_storage_path({throttle_file!r}).write(b'')")
    recipe = [
        "recipe=sample",
        f"model={THROTTLED_MODEL}",
        f"model.throttle_file={throttle_file}",
        "steps=3000",
        "batch_size=6",
    ]
    arguments = ["dataset=sample", *recipe, f"seed={kubeflow.seed}", "checkpoint_every=1500", "checkpoint_seconds=2"]
    arguments += ["threat=none", *SMALL_WORKER_PARAMETERS, *SMALL_POD_OVERRIDES]
    run = kubeflow.submit_run(*arguments, "min_workers=1", "max_workers=2")

    job = run.wait_for_log(r"trainyard scale (\S+)")[1]
    run_uri = run.wait_for_log(r"--logdir (\S+)/tensorboard")[1]
    run.wait_for_log("workers now: 2")
    kubeflow.run_kubectl("delete", "pod", kubeflow.list_worker_pods(job)[0], "--grace-period=0", "--force")
    run.wait_for_log("left at step")
    run.wait_for_log("workers now: 2")
    for count in (1, 2):
        assert run_command_in_subprocess("scale", job, count, namespace=kubeflow.namespace).returncode == 0
        run.wait_for_log(f"workers now: {count}")
    run.wait_for_log(r"train \| train +\d+%  step [1-9]")

    # With this patch, the kubelet stops the pod and marks it as failed, as in an eviction.
    eviction_patch = '{"spec": {"activeDeadlineSeconds": 1}}'
    faults = [
        lambda pod: kubeflow.run_kubectl(
            "exec", pod, "--container=main", "--", "python3", "-c", KILL_EXECUTOR_SCRIPT, check=False
        ),
        lambda pod: kubeflow.run_kubectl("delete", "pod", pod, "--grace-period=0", "--force"),
        lambda pod: kubeflow.run_kubectl("patch", "pod", pod, "--patch", eviction_patch),
    ]
    resumed_steps = []
    for inject_fault in faults:
        inject_fault(run.get_pod_name("train"))
        resumed_steps.append(int(run.wait_for_log(r"resuming from step (\d+)")[1]))
        run.wait_for_log(r"train \| train +\d+%  step")
    assert 0 < resumed_steps[0] < resumed_steps[1] < resumed_steps[2]

    run.terminate()
    assert run.wait_for_exit(1).log_text.endswith("was terminated\n")
    kubeflow.wait_for_job_deletion(job)
    kubeflow.delete_files(kubeflow.scratch_uri)
    clone = kubeflow.submit_run(*arguments, f"resume_from={run_uri}")
    assert int(clone.wait_for_log(r"resuming from step (\d+)")[1]) > resumed_steps[-1]
    assert "3,000 steps" in clone.wait_for_exit(0).log_text


def test_compare_accepts_recipes_in_ui_list_syntax(kubeflow):
    arguments = ["dataset=sample", 'recipes=["mlp","sample"]', "steps=4", "batch_size=8", f"seed={kubeflow.seed}"]
    run = kubeflow.submit_run(
        "compare",
        *arguments,
        "evaluate.limit=50",
        *QUICK_ATTACK_OVERRIDES,
        *SMALL_WORKER_PARAMETERS,
        *SMALL_POD_OVERRIDES,
    )
    *_, first_summary, second_summary, report = run.wait_for_exit(0).log_text.splitlines()
    assert "robust accuracy" in first_summary
    assert "robust accuracy" in second_summary
    assert report.endswith("/report.html")
    assert {"train (1)", "train (2)"} <= set(run.task_states)


def test_tune_runs_trials_concurrently_and_worse_model_does_not_replace_best_trial(kubeflow):
    repository_uri = f"{kubeflow.scratch_uri}/published"
    arguments = [
        "dataset=sample",
        "recipe=sample",
        "batch_size=32",
        f"seed={kubeflow.seed}",
        f"publish_to={repository_uri}",
    ]
    arguments += [*QUICK_ATTACK_OVERRIDES, *SMALL_WORKER_PARAMETERS, *SMALL_POD_OVERRIDES]
    tune_run = kubeflow.submit_run(
        "tune", *arguments, "steps=80", "search=optimizer.lr=1e-7,0.2,1e30", "parallel=3"
    ).wait_for_exit(0)
    job_events = re.findall(r"trial \d: (created|deleted)", tune_run.log_text)
    assert job_events[-4:] == ["created", "created", "deleted", "deleted"]
    assert "diverged  optimizer.lr=1e30" in tune_run.log_text
    assert "best trial: optimizer.lr=0.2" in tune_run.log_text

    worse_run = kubeflow.submit_run(*arguments, "steps=2").wait_for_exit(1)
    assert re.search(r"gate failed: .*worse", worse_run.log_text)
    versions = kubeflow.run_in_pod(f"return parse_storage_path({repository_uri!r} + '/model').list_directories()")
    page = kubeflow.run_in_pod(
        f"return parse_storage_path({repository_uri!r} + '/model/1/report.html').read().decode()"
    )
    assert (versions, tune_run.id in page) == (["1"], True)


def test_audit_submitted_by_kfp_command_reports_gate_failure(kubeflow):
    client_flags = [f"--endpoint={os.environ['KF_PIPELINES_ENDPOINT']}", f"--namespace={kubeflow.namespace}"]
    if token := os.environ.get("KF_PIPELINES_TOKEN"):
        client_flags.append(f"--existing-token={token}")
    arguments = [f"image={kubeflow.image}", "dataset=sample", f"model={THROTTLED_MODEL}", "min_accuracy=0.99"]
    arguments.append(f"overrides={' '.join([*QUICK_ATTACK_OVERRIDES, *SMALL_POD_OVERRIDES])}")
    command = [Path(sys.executable).with_name("kfp"), *client_flags, "run", "submit", "-e", EXPERIMENT]
    stdout = subprocess.run(
        [*command, "-f", REPOSITORY_ROOT / "pipelines/audit.yaml", *arguments],
        capture_output=True,
        text=True,
        check=True,
    ).stdout

    run = kubeflow.attach_to_run(re.search(r"/runs/details/(\S+)", stdout)[1]).wait_for_exit(1)
    assert re.search(r"report: \S+/report.html\n.* ended as FAILED\ngate failed: .*below the threshold", run.log_text)
    assert re.search(r"from a shell: trainyard gate --report=\w+://", run.log_text.splitlines()[-1])
    gate_attempts = [attempt for attempt in run.attempts if attempt.task == "gate"]
    assert [(attempt.state, attempt.retry_index) for attempt in gate_attempts] == [("failed", 0)]


def test_components_work_in_custom_pipeline(kubeflow, tmp_path):
    names = ("prepare", "train", "evaluate", "export", "report", "gate", "publish")
    prepare, train, evaluate, export, report, gate, publish = (
        components.load_component_from_file(REPOSITORY_ROOT / f"components/{name}/component.yaml") for name in names
    )
    repository_uri = f"{kubeflow.scratch_uri}/published"

    @dsl.pipeline
    def custom_pipeline(image: str):
        data = prepare(dataset="sample").set_container_image(image).outputs["data"]
        train_task = train(data=data, recipe="mlp", cpu=0.1, memory="1Gi", overrides=f"steps=4 seed={kubeflow.seed}")
        kubernetes.add_pod_label(train_task.set_container_image(image), ROLE_LABEL, LAUNCHER_ROLE)
        evaluation_task = evaluate(data=data, run=train_task.outputs["run"], limit=50).set_container_image(image)
        export_output = export(model=evaluation_task.outputs["evaluation"]).set_container_image(image).outputs["export"]
        report_output = (
            report(evaluation=evaluation_task.outputs["evaluation"], promotion="force")
            .set_container_image(image)
            .outputs["report"]
        )
        gate(report=report_output).set_container_image(image)
        publish(export=export_output, report=report_output, to=repository_uri).set_container_image(image)

    compiler.Compiler().compile(custom_pipeline, str(tmp_path / "custom.yaml"))
    assert "on 50 images" in kubeflow.submit_run(tmp_path / "custom.yaml").wait_for_exit(0).log_text
    assert "model.onnx" in kubeflow.run_in_pod(
        f"return list(parse_storage_path({repository_uri!r} + '/model/1').list_files())"
    )


def test_successful_run_logs_metrics_and_cache_is_never_stale(kubeflow):
    source, repository_uri = f"{kubeflow.scratch_uri}/images", f"{kubeflow.scratch_uri}/published"
    kubeflow.run_in_pod(WRITE_IMAGES_SCRIPT.format(start=0, stop=80, seed=kubeflow.seed, directory=source))
    arguments = [
        "dataset=folder",
        f"source={source}",
        *QUICK_TRAINING_ARGUMENTS,
        *QUICK_ATTACK_OVERRIDES,
        *SMALL_POD_OVERRIDES,
    ]

    publish_arguments = ["min_accuracy=0.1", "promotion=force", f"publish_to={repository_uri}"]
    first_run = kubeflow.submit_run(*arguments, *publish_arguments).wait_for_exit(0)
    summary_lines = first_run.log_text.rpartition(" succeeded\n")[2].splitlines()
    accuracy, robustness, outcome, comparison, threshold_check, *_, report, version = summary_lines
    assert outcome.endswith("decision: promoted")
    assert version.endswith(f"version 1 is current: {repository_uri}/model/1")
    assert "test accuracy" in accuracy
    assert "robust accuracy" in robustness
    assert "the first model at this location" in comparison
    assert "meets the threshold" in threshold_check
    run_directory = re.fullmatch(rf".* report: (\S+/{first_run.id})/report/\S+/report.html", report)[1]
    assert {"model.onnx", "report.html"} <= set(
        kubeflow.run_in_pod(f"return list(parse_storage_path({repository_uri!r} + '/model/1').list_files())")
    )
    for pod in first_run.pods:
        main_container = next(container for container in pod["spec"]["containers"] if container["name"] == "main")
        assert {"cpu", "memory"} <= set(main_container["resources"]["requests"]), pod["metadata"]["name"]

    repeated_run = kubeflow.submit_run(*arguments).wait_for_exit(0)
    assert [repeated_run.task_states[step] for step in CACHED_STEPS] == ["cached"] * 5
    assert accuracy in repeated_run.log_text
    assert not [
        pod for pod in repeated_run.pods if "gate" in pod["metadata"]["annotations"]["workflows.argoproj.io/node-name"]
    ]

    kubeflow.delete_files(f"{run_directory}/train")
    run_after_deletion = kubeflow.submit_run(*arguments).wait_for_exit(0)
    assert [run_after_deletion.task_states[step] for step in CACHED_STEPS] == ["cached", *["succeeded"] * 4]

    kubeflow.run_in_pod(WRITE_IMAGES_SCRIPT.format(start=80, stop=82, seed=kubeflow.seed, directory=source))
    run_with_new_images = kubeflow.submit_run(*arguments)
    assert run_with_new_images.wait_for_log(r"prepare: (cached|succeeded)")[1] == "succeeded"
    assert "80 of 82 images are unchanged" in run_with_new_images.log_text


def test_argo_template_succeeds(kubeflow):
    endpoint, secret = kubeflow.run_in_pod("return store.endpoint, store.secret_reference.secret_name")
    template = yaml.safe_load((REPOSITORY_ROOT / "pipelines/train_and_audit.argo.yaml").read_text())
    name = template["metadata"]["name"] = f"{EXPERIMENT}-{kubeflow.seed}"
    arguments = {
        "image": kubeflow.image,
        "root": kubeflow.scratch_uri,
        "store_endpoint": endpoint,
        "store_secret": secret,
    }
    arguments |= {"dataset": "sample", "recipe": "mlp", "cpu": "0.1", "memory": "1Gi"}
    arguments |= {"publish_to": f"{kubeflow.scratch_uri}/published", "promotion": "force"}
    arguments |= {
        "overrides": " ".join(["steps=4", "title='A \"quoted\" title'", *QUICK_ATTACK_OVERRIDES, *SMALL_POD_OVERRIDES])
    }
    parameters = [{"name": key, "value": value} for key, value in arguments.items()]
    spec = {"workflowTemplateRef": {"name": name}, "arguments": {"parameters": parameters}}
    workflow = {"apiVersion": WORKFLOW.api_version, "kind": "Workflow", "metadata": {"name": name}, "spec": spec}

    def get_final_status():
        status = kubeflow.cluster.get_object(WORKFLOW, name).get("status", {})
        return status.get("finishedAt") and status

    kubeflow.run_kubectl("create", "--filename=-", manifest=json.dumps(template) + json.dumps(workflow))
    try:
        status = wait_until(get_final_status)
    finally:
        kubeflow.run_kubectl("delete", "workflow,workflowtemplate", name)
    assert status["phase"] == "Succeeded", [node.get("message") for node in status["nodes"].values()]
    page = kubeflow.run_in_pod(
        f"return parse_storage_path({arguments['publish_to']!r} + '/model/1/report.html').read().decode()"
    )
    assert "A &#34;quoted&#34; title" in page


def test_invalid_input_fails_in_preflight_without_retry(kubeflow):
    run = kubeflow.submit_run("dataset=folder", f"source={kubeflow.scratch_uri}/absent").wait_for_exit(1)
    assert re.search(r"preflight failed: \S+/absent does not exist", run.log_text)
    assert "from a shell: trainyard preflight --dataset=folder" in run.log_text
    assert [(attempt.task, attempt.retry_index) for attempt in run.attempts] == [("preflight", 0)]


def test_log_reports_why_worker_or_task_is_pending(kubeflow):
    arguments = ["dataset=sample", "recipe=mlp", *SMALL_POD_OVERRIDES]
    pending_worker_run = kubeflow.submit_run(*arguments, "cpu=1000")
    pending_task_run = kubeflow.submit_run(*arguments, "pods.prepare_cpu=1000")
    pending_task_run.wait_for_log(r"prepare: waiting: .*Insufficient cpu")
    pending_worker_run.wait_for_log(r"train \| .* asks for cpu=1k .*fits on no node: .*Insufficient cpu")


def test_doctor_passes_on_deployment(kubeflow):
    process = run_command_in_subprocess("doctor", namespace=kubeflow.namespace, image=kubeflow.image)
    assert (process.returncode, process.stdout.count("ok  ")) == (0, 5), process.stdout + process.stderr
