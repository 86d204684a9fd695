"""The fingerprint that invalidates a cached prepare task."""

import pytest

from tests.fixtures.image_sources import write_files
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.steps.fingerprints import fingerprint_data_sources


@pytest.mark.parametrize(
    ("source", "extra_settings", "modified_file"),
    [
        ("set/labels.csv", {}, "set/images/1.png"),
        ("set/images", {"labels": "set/labels.csv"}, "set/labels.csv"),
        ("set/images", {"classes": "names.json"}, "names.json"),
        ("set/records", {"dataset": "tfrecord"}, "set/labels.txt"),
    ],
)
def test_fingerprint_covers_every_file_that_prepare_reads(tmp_path, monkeypatch, source, extra_settings, modified_file):
    write_files(tmp_path, ["set/labels.csv", "set/images/1.png", "set/records/a.tfrec", "names.json"])
    monkeypatch.chdir(tmp_path)
    settings = PrepareSettings.parse({"dataset": "folder", "source": source, **extra_settings})
    original_fingerprint = fingerprint_data_sources(settings)
    assert fingerprint_data_sources(settings) == original_fingerprint
    write_files(tmp_path, {modified_file: "edited"})
    assert fingerprint_data_sources(settings) != original_fingerprint
