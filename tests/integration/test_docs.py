"""The links, commands and code examples in the documentation work, and the generated reference is up to date."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from kfp import compiler

from docs import reference
from tests.fixtures.commands import REPOSITORY_ROOT, run_command_in_subprocess
from trainyard.cli import invoke_command
from trainyard.cli.app import app
from trainyard.kubeflow.invocation import PipelineInvocation
from trainyard.schemas.recipes import load_recipe
from trainyard.steps.registry import STEPS
from trainyard.training.plan import resolve_recipe

PAGES = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CONTRIBUTING.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def extract_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def extract_trainyard_commands(page):
    lines = (
        line.strip() for block in extract_code_blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()
    )
    lines = (line.replace("$IMAGE", "registry.example.com/team/trainyard:1") for line in lines)
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trainyard ")]


def test_settings_reference_is_up_to_date():
    assert reference.REFERENCE_FILE.read_text() == reference.render_settings_reference(), "run `make pipelines`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    for link_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link_path if link_path else page
        assert target.exists(), link_path
        assert not anchor or anchor in extract_heading_anchors(target), f"{link_path}#{anchor}"
    for arguments in extract_trainyard_commands(page):
        _, bound_arguments, _ = app.parse_args(arguments, exit_on_error=False)
        if arguments[0] in ("run", "submit", "pipeline") and "mine.yaml" not in arguments:
            PipelineInvocation.parse_arguments(bound_arguments.args)
        elif step_class := STEPS.get(arguments[0]):
            step_class.parse(
                {name: value for name, value in bound_arguments.arguments.items() if name in step_class.model_fields}
            )


@pytest.mark.parametrize("page_name", ["recipes.md", "robustness.md"])
def test_example_recipe_loads(page_name, tmp_path):
    (recipe_path := tmp_path / "recipe.yaml").write_text(
        extract_code_blocks(REPOSITORY_ROOT / "docs" / page_name, "yaml")[0]
    )
    assert resolve_recipe(load_recipe(str(recipe_path)), 1).model.name == "resnet"


def test_commands_in_steps_page_publish_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in extract_trainyard_commands(REPOSITORY_ROOT / "docs/steps.md"):
        invoke_command(arguments)
    assert {"model.onnx", "tensors.npz", "report.html"} <= {
        path.name for path in tmp_path.glob("work/stable/model/1/*")
    }


def test_python_example_publishes_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(extract_code_blocks(REPOSITORY_ROOT / "docs/python.md", "python")[0])
    runpy.run_path("job.py")
    assert capsys.readouterr().out.endswith("version 1 is current\n")
    assert Path("work/stable/model/1/model.onnx").exists()


def test_custom_pipeline_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    (script_path := tmp_path / "mine.py").write_text(
        extract_code_blocks(REPOSITORY_ROOT / "docs/components.md", "python")[0]
    )
    compiler.Compiler().compile(runpy.run_path(str(script_path))["mine"], str(tmp_path / "mine.yaml"))
    process = run_command_in_subprocess("run", tmp_path / "mine.yaml", out=tmp_path)
    assert (process.returncode, process.stderr.count("✓")) == (0, 4), process.stderr
    assert next(Path(re.findall("the outputs are in (.*)", process.stderr)[0]).glob("export/*/model.onnx"))
