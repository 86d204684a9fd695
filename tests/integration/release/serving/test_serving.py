"""Serves a published location with the real Triton, and validates its manifest against KServe's CRD."""

import itertools
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import jsonschema
import pytest
import yaml

from tests.fakes.model_versions import add_fake_version
from tests.fixtures.artifacts import SimulatedCrash, inject_before_mutation, read_result_files, simulate_crash
from tests.fixtures.color_models import CLASSES
from tests.fixtures.commands import REPOSITORY_ROOT, run_command
from tests.fixtures.triton_server import run_triton_server
from trainyard import predict
from trainyard.release.registry import add_version, roll_back_version
from trainyard.release.serving.kserve import build_inference_service
from trainyard.release.serving.model_repository import format_labels_file
from trainyard.release.versions import CurrentVersion
from trainyard.storage import parse_storage_path

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
#: Prints `score:index:label` for a red, a green and a blue image.
TRITON_CLIENT_SCRIPT = """
import sys, numpy, tritonclient.http as http
pixels = numpy.eye(3, dtype="float32")[:, :, None, None].repeat(8, 2).repeat(8, 3)
inputs = [http.InferInput("pixels", pixels.shape, "FP32").set_data_from_numpy(pixels)]
outputs = [http.InferRequestedOutput("scores", class_count=1)]
response = http.InferenceServerClient(sys.argv[1].removeprefix("http://")).infer("model", inputs, outputs=outputs)
sys.stdout.buffer.write(b"\\n".join(response.as_numpy("scores").ravel()))
"""


@pytest.fixture(scope="module")
def published_location(color_model, tmp_path_factory):
    """A location with version 1, the rolled-back version 2, and what an interrupted publish of version 3 has left."""
    root = tmp_path_factory.mktemp("published")
    run_command("report", evaluation=color_model.evaluation, export=color_model.export, out=root / "report")
    run_command("publish", export=color_model.export, report=root / "report", to=root / "stable")
    location = parse_storage_path(root / "stable")
    metadata, files = CurrentVersion.read(location).result, read_result_files(location / "model/1")
    files["notes.txt"] = b""  # an additional file makes the same model a new version
    add_version(location, files, metadata)
    roll_back_version(location, None)
    for number in itertools.count(len(files)):
        with inject_before_mutation(location, number, simulate_crash), suppress(SimulatedCrash):
            add_version(location, files, metadata)
        if (location / "model/3").list_files():
            break
    assert len((location / "model").list_directories()) == 5  # three versions, a staging and a backup directory
    return location.path


@pytest.fixture(scope="module")
def server(published_location):
    """Triton with its default arguments."""
    with run_triton_server(published_location, arguments=[]) as server:
        yield server


def test_client_script_matches_evaluate(server, color_model):
    expected_rows = color_model.predictions
    images = [color_model.images / row.file for row in expected_rows]
    process = server.run_python(server.model_repository / "client.py", server.url, *images)
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(row["label"], row["version"]) for row in rows] == [(row.label, 1) for row in expected_rows], process.stderr
    assert [row["probability"] for row in rows] == pytest.approx([row.probability for row in expected_rows], abs=1e-4)
    assert [entry.name for entry in server.model_repository.iterdir() if entry.is_dir()] == ["model"]


def test_triton_client_receives_class_names(server):
    process = server.run_python("-X", "utf8", "-c", TRITON_CLIENT_SCRIPT, server.url)
    assert [line.split(":", 2)[2] for line in process.stdout.splitlines()] == CLASSES, process.stderr


def test_client_script_reports_errors_in_one_line(server, tmp_path):
    process = server.run_python(server.model_repository / "client.py", server.url, __file__)
    assert (process.returncode, process.stderr) == (1, f"{__file__} is not an image\n")
    process = server.run_python(shutil.copy(server.model_repository / "client.py", tmp_path), server.url, __file__)
    assert "the server has version 1, and" in process.stderr


def test_manifest_tolerates_other_directories_and_disables_loading_api(published_location, color_model, tmp_path):
    location = parse_storage_path(shutil.copytree(published_location, tmp_path / "stable"))
    for name in ("lost+found/0", "notes/config.pbtxt"):
        (location / name).write(b"user data")
    manifest = yaml.safe_load((location / "inference-service.yaml").read())
    probe_path = manifest["spec"]["predictor"]["model"]["readinessProbe"]["httpGet"]["path"]
    open_url, expected = build_opener(ProxyHandler({})).open, color_model.predictions[0]
    with run_triton_server(location) as server:
        for action in ("load", "unload"):
            with pytest.raises(HTTPError) as error:
                open_url(f"{server.url}/v2/repository/models/model/{action}", b"{}")
            with error.value as response:
                assert b"load / unload is not allowed" in response.read()
        for path in (probe_path, "/v2/health/ready"):
            with open_url(server.url + path) as response:
                assert response.status == 200
        prediction = server.classify_image(color_model.images / expected.file)
    assert (prediction["label"], prediction["version"]) == (expected.label, 1)


@pytest.mark.parametrize("is_migrated", [False, True], ids=["new location", "migrated location"])
def test_format_1_version_is_served(cli, color_model, tmp_path, is_migrated):
    if is_migrated:
        shutil.copytree(FORMAT_1_DIRECTORY / "publish", tmp_path, dirs_exist_ok=True)
        add_fake_version(parse_storage_path(tmp_path), "newer")
    else:
        cli("publish", export=FORMAT_1_DIRECTORY / "export", report=FORMAT_1_DIRECTORY / "report", to=tmp_path)
    cli("rollback", to=tmp_path, version=1)
    image = color_model.images / color_model.predictions[0].file
    (expected,) = predict(model=tmp_path, pictures=image).predictions
    with run_triton_server(tmp_path) as server:
        response = server.classify_image(image)
    probability = pytest.approx(expected.probability, abs=1e-4)
    assert response == {"label": expected.label, "probability": probability, "version": 1}


def test_labels_file_has_one_line_per_class():
    assert format_labels_file(["a\nb", "", "c\r\n"]) == "a b\n\nc\n"


@pytest.mark.parametrize(
    ("location", "expected_prefix", "expected_uri"),
    [
        ("/models/Pets_v2", "pets-v2", "pvc://{name}/"),
        ("minio://models/2027 é: x", "model-2027-x", "s3://models/2027 é: x/"),
        ("s3://models/猫", "model", "s3://models/猫/"),
        (f"s3://models/{'a' * 20}-{'b' * 60}", "a" * 20, f"s3://models/{'a' * 20}-{'b' * 60}/"),
    ],
)
def test_manifest_has_valid_name_and_directory_uri(location, expected_prefix, expected_uri, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")  # required to parse the URI, but never contacted
    manifest = yaml.safe_load(build_inference_service(parse_storage_path(location), 3))
    name = manifest["metadata"]["name"]
    assert re.fullmatch(f"{expected_prefix}-[0-9a-f]{{8}}", name)
    assert manifest["spec"]["predictor"]["model"]["storageUri"] == expected_uri.format(name=name)


def test_service_names_of_different_locations_differ(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    roots, names = ["/shop", "/pets", "s3://shop", "s3://pets"], ["a_b", "A-b", "猫", "犬", "c" * 40, "c" * 41]
    locations = [parse_storage_path(f"{root}/{name}") for root, name in itertools.product(roots, names)]
    service_names = {yaml.safe_load(build_inference_service(location, 1))["metadata"]["name"] for location in locations}
    assert len(service_names) == len(locations)
    assert max(map(len, service_names)) == 30


def forbid_unknown_fields(schema):
    """Return a copy of `schema` that rejects unlisted fields, like the API server's strict validation."""
    if "properties" not in schema:
        return schema
    properties = {name: forbid_unknown_fields(field) for name, field in schema["properties"].items()}
    return schema | {"properties": properties, "additionalProperties": False}


def test_manifest_conforms_to_kserve_crd(published_location):
    default_path = Path(
        os.environ.get("TRAINYARD_TEST_DATA", ""), "cluster/crds/serving.kserve.io_inferenceservices.yaml"
    )
    crd_path = Path(os.environ.get("TRAINYARD_TEST_KSERVE_CRD") or default_path)
    if not crd_path.is_file():
        pytest.skip("needs KServe's InferenceService CRD: set TRAINYARD_TEST_KSERVE_CRD to its file")
    crd = yaml.load(crd_path.read_text(), yaml.CSafeLoader)["spec"]
    schemas = {
        f"{crd['group']}/{version['name']}": version["schema"]["openAPIV3Schema"]
        for version in crd["versions"]
        if version["served"]
    }
    manifest = yaml.safe_load((published_location / "inference-service.yaml").read_text())
    validator = jsonschema.Draft4Validator(forbid_unknown_fields(schemas[manifest["apiVersion"]]))
    validator.validate(manifest)
    assert manifest["kind"] == crd["names"]["kind"]
    manifest["spec"]["predictor"]["model"]["storageURL"] = "misspelled"
    assert not validator.is_valid(manifest)
