"""Four nightly runs and a rollback on a growing set of real images, with MinIO as the store and Triton as the server.

The models' accuracies are about 23%, 61%, 15% and 76%. Rounding differences between CPUs cannot close those gaps.
"""

import pytest

import trainyard
from tests.fixtures.artifacts import read_all_files
from tests.fixtures.nightly_retraining import RARE_CLASS, GrowingImageDirectory, NightlyRun
from tests.fixtures.triton_server import run_triton_server
from trainyard.errors import TrainyardError
from trainyard.storage import parse_storage_path

QUERY_COUNT = 5


def assert_serves_model(server, source, version, run, other_run=None):
    """Query `server` with the images on which the model of `run` is most confident and `other_run` disagrees."""
    rows = list(run.read_predictions().values())
    if other_run:
        other_predictions = other_run.read_predictions()
        rows = [row for row in rows if other_predictions.get(row.file, row).label != row.label]
    queried_rows = sorted(rows, key=lambda row: -row.probability)[:QUERY_COUNT]
    responses = [server.classify_image(source / row.file) for row in queried_rows]
    assert [response["version"] for response in responses] == [version] * QUERY_COUNT
    assert [response["label"] for response in responses] == [row.label for row in queried_rows]


def test_nightly_runs_promote_only_improvements_and_can_be_rolled_back(cifar_root, bucket, tmp_path):
    source, production = tmp_path / "images", f"{bucket}/stable"
    images = GrowingImageDirectory(source, cifar_root)
    first, better, worse, mislabeled = (NightlyRun(tmp_path / f"night-{number}", production) for number in range(1, 5))

    images.add_images(train_count=3, test_count=120)
    assert first.train_and_report(source, "mlp", epochs=4, batch_size=8, seed=1).comparison.production is None
    assert first.publish_model().version == 1
    with run_triton_server(production) as server:
        assert_serves_model(server, source, 1, first)

    images.add_images(train_count=400, test_count=160)
    report = better.train_and_report(source, "quick", epochs=1, batch_size=64, **{"model.widths": [16, 24, 24]})
    assert report.comparison.overall.better
    assert better.publish_model().version == 2
    published_files = read_all_files(parse_storage_path(production))

    images.add_images(train_count=450, test_count=180)
    worse.train_and_report(source, "mlp", steps=1, batch_size=8, **{"optimizer.lr": 1e-6})
    with pytest.raises(TrainyardError, match="It is worse than production by more than the margin"):
        worse.publish_model()

    images.add_images(train_count=700, test_count=200)
    images.mislabel_class(RARE_CLASS, "deer")
    report = mislabeled.train_and_report(source, "quick", epochs=2, batch_size=64, **{"model.widths": [16, 32, 32]})
    assert report.comparison.overall.better
    with pytest.raises(TrainyardError, match=f"worse than production in the class {RARE_CLASS}: an F1 score of 0%"):
        mislabeled.publish_model()

    assert read_all_files(parse_storage_path(production)) == published_files
    with run_triton_server(production) as server:
        for other_run in (first, worse, mislabeled):
            assert_serves_model(server, source, 2, better, other_run)

    assert trainyard.rollback(to=production).version == 1
    with run_triton_server(production) as server:
        assert_serves_model(server, source, 1, first, better)
    assert [version.run for version in trainyard.versions(of=production).published] == ["night-1", "night-2"]
