"""Writes every generated YAML file. Usage: python -m pipelines.generate"""

import importlib
import tempfile
from pathlib import Path

from kfp.compiler import Compiler

from pipelines.argo import render_workflow_template

REPOSITORY_ROOT = Path(__file__).parents[1]
# The function names differ from the component names, because KFP would load a pipeline that is named after one of its
# components as that component.
PIPELINE_FUNCTIONS = {
    "train_and_audit": "train_and_audit",
    "tune": "tune_and_audit",
    "audit": "audit",
    "compare": "compare_recipes",
}


def render_generated_files() -> dict[Path, str]:
    """Compile every pipeline and component, and return the content of each generated file by path."""
    directory = REPOSITORY_ROOT / "pipelines"
    files = {
        directory / f"{name}.yaml": _compile_to_yaml(f"pipelines.{name}", function_name)
        for name, function_name in PIPELINE_FUNCTIONS.items()
    }
    files[directory / "train_and_audit.argo.yaml"] = render_workflow_template(files[directory / "train_and_audit.yaml"])
    for source in sorted(REPOSITORY_ROOT.glob("components/*/component.py")):
        name = source.parent.name
        files[source.with_suffix(".yaml")] = _compile_to_yaml(f"components.{name}.component", name)
    return files


def _compile_to_yaml(module_name: str, function_name: str) -> str:
    definition = getattr(importlib.import_module(module_name), function_name)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", suffix=".yaml") as file:
        Compiler().compile(definition, file.name)
        return file.read()


if __name__ == "__main__":
    for path, text in render_generated_files().items():
        path.write_text(text)
