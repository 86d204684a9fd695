"""Measures the time that Kubeflow adds to a pipeline run.

Requires `KF_PIPELINES_ENDPOINT`, and `IMAGE`, a trainyard container image that the cluster can pull.
"""

import secrets
from collections.abc import Iterator

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    compare_interleaved,
    get_optional_variable,
    measure_wall_time,
    run_python,
)

_SAMPLE_PARAMETERS = ("dataset=sample", "recipe=sample")


def benchmark_overhead(context: BenchmarkContext) -> Iterator[ResultRow]:
    if not get_optional_variable("KF_PIPELINES_ENDPOINT") or not (container_image := get_optional_variable("IMAGE")):
        return

    def run_on_kubeflow() -> None:
        cache_busting_seed = f"prepare.seed={secrets.randbelow(10**9)}"
        run_python(
            "-m",
            "trainyard",
            "submit",
            "--wait",
            *_SAMPLE_PARAMETERS,
            f"image={container_image}",
            "cpu=1",
            "memory=1Gi",
            cache_busting_seed,
        )

    def run_locally() -> None:
        context.run_trainyard("run", *_SAMPLE_PARAMETERS)

    yield compare_interleaved(
        "The `sample` pipeline on Kubeflow",
        "`trainyard run`",
        lambda: measure_wall_time(run_locally),
        lambda: measure_wall_time(run_on_kubeflow),
    )
