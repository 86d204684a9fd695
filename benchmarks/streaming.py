"""Measures how many bytes an S3 server sends during a streamed training run.

Usage: python -m benchmarks.streaming CIFAR_SOURCE

Requires `minio` on the PATH. The byte count comes from MinIO's metrics endpoint.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import urllib3

from benchmarks.harness import BenchmarkContext
from benchmarks.recipes import write_image_directory
from tests.fixtures.commands import assert_same_state
from tests.fixtures.s3_servers import run_minio_server

RECIPE_OVERRIDES = [
    "crop=1/16",
    "augment.flip=none",
    "epochs=2",
    "batch_size=120",
    "shards=3",
    "stream=always",
    "threads=1",
]


def get_megabytes_sent() -> float:
    metrics = urllib3.request("GET", f"{os.environ['AWS_ENDPOINT_URL']}/minio/metrics/v3/api/requests").data.decode()
    return sum(map(float, re.findall(r"^minio_api_requests_traffic_sent_bytes\S* (\S+)", metrics, re.M))) / 1e6


def main(source: str, scratch_directory: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("MINIO_PROMETHEUS_AUTH_TYPE", "public")
    context = BenchmarkContext(source, scratch_directory)
    with run_minio_server(scratch_directory) as server:
        data_uri = f"{server.create_bucket(monkeypatch)}/data"
        # The dataset is much larger than a worker's cache.
        directory = write_image_directory(context, 256, "jpg", train=[340] * 10, test=[1] * 10)
        context.run_trainyard("prepare", "--dataset=folder", f"--source={directory}", "--validation=0", out=data_uri)
        print("| Workers | Sent by the store, for two epochs of 668 MB |\n|---|---|")
        for workers in (1, 2, 3):
            initial_megabytes, run_directory = get_megabytes_sent(), scratch_directory / f"run-{workers}"
            context.run_trainyard(
                "train",
                f"--data={data_uri}",
                "--recipe=mlp",
                f"--workers={workers}",
                "--set",
                *RECIPE_OVERRIDES,
                out=run_directory,
            )
            assert_same_state(scratch_directory / "run-1", run_directory)
            print(f"| {workers} | {get_megabytes_sent() - initial_megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as monkeypatch:
        main(sys.argv[1], Path(directory), monkeypatch)
