"""Test that building an image manifest takes time linear in the number of classes."""

import sys

import pytest

from tests.fixtures.image_sources import encode_image, generate_pixels, write_files
from trainyard.data.readers import image_folder
from trainyard.schemas.settings.prepare import PrepareSettings

IMAGE_CONTENT = encode_image(generate_pixels(0))


def count_trace_events(function, *arguments):
    """Count the calls and lines that `function` executes. Unlike elapsed time, the count is independent of load."""
    event_count = 0

    def trace_event(*_):
        nonlocal event_count
        event_count += 1
        return trace_event

    previous_trace = sys.gettrace()
    sys.settrace(trace_event)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous_trace)
    return event_count


@pytest.mark.parametrize(
    ("path_templates", "overrides"),
    [
        ("n{0}/1.png", {}),
        ("train/n{0}/images/1.png val/n{0}/2.png", {}),
        ("n{0}/train/1.png n{0}/test/2.png", {}),
        ("group{0}/n{0}/1.png", {"layout": "*/class"}),
    ],
)
def test_manifest_construction_scales_linearly_with_class_count(tmp_path, monkeypatch, path_templates, overrides):
    manifests = []
    monkeypatch.setattr(image_folder, "ingest_images", lambda manifest, _: manifests.append(manifest))
    event_counts = []
    for class_count in (30, 300):
        names = [template.format(index) for template in path_templates.split() for index in range(class_count)]
        source = write_files(tmp_path / str(class_count), dict.fromkeys(names, IMAGE_CONTENT))
        settings = PrepareSettings.parse({"dataset": "folder", "source": source, **overrides})
        event_counts.append(count_trace_events(image_folder.read_image_folder, settings))
    assert [len(manifest.encoded_labels.class_names) for manifest in manifests] == [30, 300]
    assert event_counts[1] < 10.2 * event_counts[0]
