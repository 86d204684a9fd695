"""A fake Argo controller, which runs the containers of a WorkflowTemplate as pods in topological order."""

import graphlib
import json
import re

import yaml

from tests.fakes.kubeflow.pod_runner import build_pod_manifest, run_pod

# Like Argo's executor, this script collects the output parameters from the files that the command writes.
_WRAPPER_SCRIPT = """
import json, pathlib, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
files = json.loads(sys.argv[1])
print("\\nOUTPUTS", json.dumps({name: pathlib.Path(path).read_text() for name, path in files.items()}))
"""


def run_workflow(cluster, workflow_template, parameters):
    """Run `workflow_template` as a workflow named `test`, and assert that every task succeeds."""
    spec = workflow_template["spec"]
    values = {item["name"]: item.get("value") for item in spec["arguments"]["parameters"]} | parameters
    variables = {"workflow.name": "test"} | {f"workflow.parameters.{name}": value for name, value in values.items()}
    templates = {template["name"]: template for template in spec["templates"]}
    tasks = {task["name"]: task for task in templates[spec["entrypoint"]]["dag"]["tasks"]}
    for name in graphlib.TopologicalSorter({name: task["dependencies"] for name, task in tasks.items()}).static_order():
        if _substitute_variables(tasks[name].get("when", "true"), variables) == "false":
            continue
        arguments = _substitute_variables(tasks[name], variables)["arguments"]["parameters"]
        inputs = {f"inputs.parameters.{item['name']}": item["value"] for item in arguments}
        template = _substitute_variables(templates[tasks[name]["template"]], variables | inputs)
        output_parameters = template.get("outputs", {}).get("parameters", [])
        output_files = {item["name"]: item["valueFrom"]["path"] for item in output_parameters}
        command = ["python3", "-c", _WRAPPER_SCRIPT, json.dumps(output_files), *template["container"]["command"]]
        patch = parse_pod_patch(template.get("podSpecPatch", '{"containers": [{}]}'))
        container = template["container"] | {"command": command} | patch.pop("containers")[0]
        labels = template.get("metadata", {}).get("labels", {})
        manifest = build_pod_manifest(
            f"argo-{name}", labels, container, serviceAccountName=spec["serviceAccountName"], **patch
        )
        result = run_pod(cluster, manifest)
        assert result.succeeded, result.log
        outputs = json.loads(result.log.rpartition("OUTPUTS")[2])
        variables |= {f"tasks.{name}.outputs.parameters.{key}": value for key, value in outputs.items()}


def parse_pod_patch(text):
    """Parse a `podSpecPatch` as Argo does: text that starts with a brace is JSON, never flow-style YAML."""
    return json.loads(text) if text.startswith("{") else yaml.safe_load(text)


def _substitute_variables(value, variables):
    def replace_tag(match):
        tag = match[1]
        return json.dumps(_evaluate_expression(tag[1:], variables) if tag.startswith("=") else variables[tag])[1:-1]

    return json.loads(re.sub(r"\{\{(=.*?|[\w.-]+)\}\}", replace_tag, json.dumps(value)))


def _evaluate_expression(expression, variables):
    """Evaluate the expression forms that the template uses: `a`, `a != b` and `a != b ? c + d : e`."""

    def evaluate_term(term):
        if call := re.fullmatch(r"lower\((.*)\)", term):
            return evaluate_term(call[1]).lower()
        if call := re.fullmatch(r"sprig\.trimSuffix\('/', (.*)\)", term):
            return evaluate_term(call[1]).removesuffix("/")
        return term.strip("'") if term.startswith("'") else variables[term]

    if " != " not in expression:
        return evaluate_term(expression)
    left, right, if_true, if_false = re.fullmatch(r"(\S+) != (\S+)(?: \? (.*) : (.*))?", expression).groups()
    is_true = evaluate_term(left) != evaluate_term(right)
    if not if_true:
        return str(is_true).lower()
    return "".join(map(evaluate_term, (if_true if is_true else if_false).split(" + ")))
