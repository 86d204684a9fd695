"""The commands that are not steps: running and submitting pipelines, listing recipes, and cluster operations."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from trainyard.cli.app import JsonFlag, app, configure_stdout, print_lines, print_result
from trainyard.errors import InputError
from trainyard.schemas.recipes import AUTO_RECIPE, BUILTIN_RECIPES, load_recipe
from trainyard.schemas.settings.training import DoctorSettings
from trainyard.storage import parse_storage_path

_AUTO_RECIPE_TITLE = "The default: speedrun for images of up to 32x32 pixels, and finetune for larger images"
_PIPELINE_GROUP = Group("Pipelines", sort_key=0)
_TOOL_GROUP = Group("Tools", sort_key=2)

_PipelineArgument = Annotated[
    str,
    Parameter(
        help="The pipeline (`train_and_audit` by default, `tune`, `audit`, `compare`, or a compiled YAML file), "
        "followed by parameters and overrides as `name=value`."
    ),
]


@app.command(name="run", group=_PIPELINE_GROUP, sort_key=0)
def run_pipeline(
    *arguments: _PipelineArgument,
    out: Annotated[Path, Parameter(help="Directory in which each run creates a subdirectory.")] = Path("runs"),
    json: JsonFlag = False,
) -> None:
    """Run a compiled pipeline on this machine.

    For example: `trainyard run dataset=folder source=images recipe=finetune epochs=5 attack.limit=100`.
    """
    from trainyard.kubeflow.invocation import PipelineInvocation

    invocation = PipelineInvocation.parse_arguments(arguments)
    # Imported after parsing, so that invalid arguments are reported without waiting for the import.
    from trainyard.kubeflow.local_runner import run_pipeline_locally

    local_run = run_pipeline_locally(invocation, out)
    if json and local_run.report:
        print_result(local_run.report.result.kind, local_run.report.result, str(local_run.report.location), json)
    elif local_run.summary:
        print_lines(dict.fromkeys(local_run.summary))  # publish repeats the report's decision
    if local_run.error:
        raise local_run.error


@app.command(name="pipeline", group=_PIPELINE_GROUP, sort_key=0)
def write_pipeline(
    *arguments: _PipelineArgument, out: Annotated[str, Parameter(help="The YAML file to write.")]
) -> None:
    """Write a pipeline's YAML with custom parameter defaults, so that a run in the Kubeflow UI needs no input.

    For example: `trainyard pipeline image=registry.example.com/team/trainyard:1 gpus=1 --out pipeline.yaml`.
    """
    from trainyard.kubeflow.invocation import PipelineInvocation

    invocation = PipelineInvocation.parse_arguments(arguments)
    invocation.validate_for_cluster()
    output_path = parse_storage_path(out)
    if output_path.exists() and b"\npipelineInfo:" not in output_path.read():
        raise InputError(f"{output_path} exists and is not a compiled pipeline: choose another file for --out")
    output_path.write(invocation.render_yaml_with_defaults().encode())
    print(f"upload {output_path} in the Kubeflow UI, or pass it to `trainyard submit`")


@app.command(name="submit", group=_PIPELINE_GROUP, sort_key=0)
def submit_pipeline(
    *arguments: _PipelineArgument,
    endpoint: Annotated[str, Parameter(env_var="KF_PIPELINES_ENDPOINT", help="URL of the Kubeflow Pipelines API.")],
    namespace: Annotated[str | None, Parameter(help="Your profile's namespace, on a multi-user installation.")] = None,
    experiment: Annotated[str, Parameter(help="The Kubeflow experiment to create the run in.")] = "trainyard",
    wait: Annotated[bool, Parameter(negative=(), help="Wait for the run, and exit 1 unless it succeeds.")] = False,
    run_id: Annotated[str | None, Parameter(help="Wait for this existing run instead of submitting one.")] = None,
    timeout: Annotated[
        float, Parameter(help="Maximum seconds to wait. A run that this command submitted is then terminated.")
    ] = 7 * 24 * 3600,
) -> None:
    """Submit a pipeline run to Kubeflow, and optionally wait for it. Set KF_PIPELINES_TOKEN to send a bearer token."""
    from trainyard.kubeflow.invocation import PipelineInvocation

    if run_id and arguments:
        raise InputError("--run-id waits for an existing run, so it takes no parameters")
    invocation = None if run_id else PipelineInvocation.parse_arguments(arguments)
    if invocation:
        invocation.resolve_parameters()
        invocation.validate_for_cluster()
    # Imported after validation, so that invalid arguments are reported without waiting for the imports.
    from trainyard.kubeflow.client import PipelinesClient
    from trainyard.kubeflow.run_monitor import RunMonitor

    client = PipelinesClient(endpoint, namespace)
    active_run_id = client.submit_run(invocation, experiment) if invocation else str(run_id)
    print(active_run_id, flush=True)
    if wait or run_id:
        RunMonitor(client, active_run_id).wait_for_run_completion(timeout, terminate_on_timeout=bool(invocation))


@app.command(name="recipes", group=_TOOL_GROUP, sort_key=0)
def print_recipes(
    name: Annotated[str | None, Parameter(help="Print the YAML of this recipe, to copy or extend.")] = None, /
) -> None:
    """List the built-in recipes, or print one."""
    if name == AUTO_RECIPE:
        print(_AUTO_RECIPE_TITLE)
    elif name:
        load_recipe(name)  # Rejects an unknown name or an invalid file.
        configure_stdout(encoding="utf-8")
        print(parse_storage_path(BUILTIN_RECIPES.get(name, name)).read().decode("utf-8-sig"), end="")
    else:
        titles = {AUTO_RECIPE: _AUTO_RECIPE_TITLE} | {recipe: load_recipe(recipe).title for recipe in BUILTIN_RECIPES}
        name_width = max(map(len, titles))
        print("\n".join(f"{recipe:{name_width}}  {title}" for recipe, title in titles.items()))


@app.command(name="scale", group=_TOOL_GROUP, sort_key=0)
def scale_training_job(
    job: Annotated[str, Parameter(help="The job's name, or the location of its run.")],
    workers: Annotated[int, Parameter(help="The new number of workers, between the job's MIN and MAX.")],
    *,
    namespace: Annotated[str | None, Parameter(help="The job's namespace. Unset: the current namespace.")] = None,
) -> None:
    """Change the number of workers of a running training job, in the cluster or on this machine."""
    from trainyard.distributed.scaling import scale_job

    print(scale_job(job, workers, namespace))


@app.command(name="doctor", group=_TOOL_GROUP, sort_key=0)
def diagnose_cluster(*, settings: Annotated[DoctorSettings | None, Parameter(name="*")] = None) -> None:
    """Check that a cluster can run the pipelines, and print the fix for each failed check."""
    from trainyard.kubeflow.doctor import check_cluster

    check_cluster(settings or DoctorSettings())
