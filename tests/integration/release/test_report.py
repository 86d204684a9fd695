"""Tests the report step: the HTML page, the threshold checks, and the formatting of metrics."""

import html
import json
import re
import shutil
import tracemalloc
from functools import partial
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.fixtures import cifar
from trainyard.errors import InputError, TrainyardError
from trainyard.release.formatting import format_threshold_check
from trainyard.release.reports.charts import Axis, Scale
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.release import ThresholdCheck
from trainyard.schemas.settings.model_steps import ReportSettings

MARKUP = '<script>alert("x")</script> | *b* [a](b) $\\oops$'
PET_CLASSES = ["cat", "dog", "tench, a fish"]
#: The (label, predicted class, count) cells of a confusion matrix with recalls of 90%, 60% and 20%.
PET_CONFUSION_CELLS = [(0, 0, 90), (0, 1, 10), (1, 1, 6), (1, 0, 4), (2, 2, 1), (2, 0, 4)]


class ParsedReport(HTMLParser):
    """The tag names, referenced URLs and text of the report.html in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.tags, self.urls, self.text = [], [], ""
        self.feed((directory / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run_report(cli, sample_evaluation, sample_attack, sample_export, tmp_path):
    inputs = {"evaluation": sample_evaluation, "attack": sample_attack, "export": sample_export}
    return partial(cli, "report", **inputs, out=tmp_path / "report")


@pytest.fixture
def run_report_with_confusion(cli, sample_evaluation, tmp_path):
    """A function that runs report on a copy of the sample evaluation with other classes and confusion cells."""

    def run_report_with_confusion(classes, cells, result_fields=None, **flags):
        evaluation = shutil.copytree(sample_evaluation, tmp_path / "evaluation", dirs_exist_ok=True)
        result = json.loads((evaluation / "result.json").read_text())
        for derived_field in ("balanced_accuracy", "class_accuracy", "class_precision"):
            del result[derived_field]
        del result["files"]["predictions.csv"]
        result |= {
            "count": sum(count for _, _, count in cells),
            "classes": classes,
            "confusion": None,
            "confusion_cells": cells,
            "mistakes": [],
            "checkpoints": result["checkpoints"][-1:],
            "history": None,
            "data_splits": {},
            **(result_fields or {}),
        }
        (evaluation / "result.json").write_text(json.dumps(result))
        return cli("report", evaluation=evaluation, out=tmp_path / "report", **flags)

    return run_report_with_confusion


def test_page_is_complete_and_self_contained(run_report, tmp_path):
    result = run_report(min_accuracy=0.3)
    page = ParsedReport(tmp_path / "report")
    for expected_text in (
        "Passed",
        "Synthetic data",
        format_percentage(result.accuracy, result.count),
        "16/255",
        "★",
        f"{result.date:%Y-%m-%d}",
        result.run,
        f"{result.data_splits['train']:,} train",
        "No threshold was set on balanced accuracy, single classes or accuracy under attack",
        "on the same 60 images without it",
        "by up to 16 of its 255 levels",
        "expected calibration error",
        "solid disc",
        result.inputs["model"],
    ):
        assert expected_text in page.text
    assert page.text.index("Passed") < page.text.index("Not gated") < page.text.index("Test accuracy")
    assert page.tags.count("img") > 4
    assert page.tags.count("svg") == 5
    assert all(url.startswith("data:") for url in page.urls)
    assert "script" not in page.tags


def test_report_and_model_card_escape_user_text(cli, run_training, tmp_path):
    class_names = "".join(f"{MARKUP} {index}\n" for index in range(10)).encode()
    source = cifar.write_directory(tmp_path / "source", cifar.make_binary_files() | {"batches.meta.txt": class_names})
    data = tmp_path / "data"
    cli("prepare", source=source, out=data)
    run_training(f"title={MARKUP}", data=data)
    model_flags = {"network": "tests.fixtures.networks:build_tiny_cnn", "model": tmp_path / "run"}
    cli("evaluate", data=data, out=tmp_path / "evaluation", **model_flags)
    cli("export", out=tmp_path / "export", **model_flags)
    cli("report", evaluation=tmp_path / "evaluation", out=tmp_path / "report")
    page = ParsedReport(tmp_path / "report")
    assert "script" not in page.tags
    assert page.text.count(MARKUP) > 20
    model_card = MarkdownIt("commonmark").enable("table").render((tmp_path / "export/model-card.md").read_text())
    assert model_card.count(html.escape(MARKUP)) == 11


@pytest.mark.parametrize(
    ("setting", "metric_name"), [("min_accuracy", "accuracy"), ("min_robust_accuracy", "robust accuracy")]
)
def test_unmet_threshold_is_reported_and_fails_gate_and_publish(
    run_report, cli, sample_export, tmp_path, setting, metric_name
):
    run_report(**{setting: 1})
    assert "Rejected" in ParsedReport(tmp_path / "report").text
    with pytest.raises(TrainyardError, match=f"rejected. {metric_name.capitalize()} .* is below the threshold of 100"):
        cli("gate", report=tmp_path / "report")
    with pytest.raises(TrainyardError, match="below the threshold"):
        cli("publish", export=sample_export, report=tmp_path / "report", to=tmp_path / "stable")
    assert not (tmp_path / "stable").exists()


def test_publish_never_overwrites_user_files(run_report, cli, sample_export, tmp_path):
    run_report()
    run_publish = partial(cli, "publish", export=sample_export, report=tmp_path / "report")
    location = cifar.write_directory(tmp_path / "stable", {"notes.txt": b"user data"})
    for _ in range(2):
        result = run_publish(to=location)
    assert (location / result.folder / "model.onnx").read_bytes() == (sample_export / "model.onnx").read_bytes()
    assert (location / "notes.txt").read_bytes() == b"user data"
    with pytest.raises(InputError, match="was not written by trainyard"):
        run_publish(to=cifar.write_directory(tmp_path / "conflicting", {"client.py": b""}))


def test_report_rejects_inputs_of_different_models(run_report, cli, sample_data, sample_run, tmp_path):
    cli("evaluate", data=sample_data, run=sample_run, checkpoints=40, limit=10, out=tmp_path / "step-40")
    with pytest.raises(InputError, match="differ in their model"):
        run_report(evaluation=tmp_path / "step-40")


def test_threshold_in_percent_is_rejected(run_report):
    with pytest.raises(InputError, match="min_accuracy"):
        run_report(min_accuracy=93)


def test_page_shows_misclassified_images_with_file_names(run_report, sample_evaluation, tmp_path):
    run_report()
    mistakes = json.loads((sample_evaluation / "result.json").read_text())["mistakes"]
    page = (tmp_path / "report/report.html").read_text()
    assert mistakes
    assert all(f'<img alt="{mistake["file"]}" src="data:image/png' in page for mistake in mistakes)


@pytest.mark.parametrize(
    ("thresholds", "expected_messages"),
    [
        ({"min_balanced_accuracy": 0.56}, ["balanced accuracy 57% meets"]),
        ({"min_balanced_accuracy": 0.6}, ["balanced accuracy 57% is below"]),
        ({"min_class_accuracy": 0.2}, ["the weakest class (tench, a fish) 20% meets"]),
        ({"min_class_accuracy": 0.7}, ["(tench, a fish) 20% is below the threshold of 70%, as is dog"]),
        (
            {"min_class_accuracy": 0.6, "class_floors": "tench, a fish=0,cat=0.95"},
            ["(cat) 90% is below the threshold of 95%", "the weakest other class (dog) 60% meets"],
        ),
    ],
)
def test_class_thresholds_are_checked_against_recalls(run_report_with_confusion, thresholds, expected_messages):
    result = run_report_with_confusion(PET_CLASSES, PET_CONFUSION_CELLS, **thresholds)
    for message, check in zip(expected_messages, result.checks, strict=True):
        assert message in format_threshold_check(check)
    assert result.passed == all("meets" in message for message in expected_messages)


@pytest.mark.parametrize(
    "thresholds", [{"min_class_accuracy": 0.1}, {"min_balanced_accuracy": 0.1}, {"class_floors": "yak=.1"}]
)
@pytest.mark.parametrize("yak_cells", [[], [(3, 3, 1)], [(3, 3, 2)]], ids=["none", "one", "two"])
def test_class_with_too_few_test_images_fails_threshold(run_report_with_confusion, thresholds, yak_cells):
    result = run_report_with_confusion([*PET_CLASSES, "yak"], PET_CONFUSION_CELLS + yak_cells, **thresholds)
    assert (result.passed, result.decision.outcome) == (False, "rejected")
    assert re.search("test images? of yak", result.decision.reasons[0])


def test_placeholder_class_needs_no_test_images(run_report_with_confusion):
    thresholds = {"min_class_accuracy": 0.1, "min_balanced_accuracy": 0.1}
    fields = {"placeholder_classes": ["yak"]}
    result = run_report_with_confusion([*PET_CLASSES, "yak"], PET_CONFUSION_CELLS, fields, **thresholds)
    assert (result.passed, result.decision) == (True, None)
    assert "(tench, a fish) meets its threshold on 5 images, but its 95% interval starts at 4%" in str(result.not_gated)


def test_limited_evaluation_meets_threshold_only_with_its_whole_interval(run_report_with_confusion):
    def is_threshold_met(test_image_count, threshold):
        fields = {"accuracy": 1, "data_splits": {"test": test_image_count}}
        return run_report_with_confusion(["a", "b"], [(0, 0, 5), (1, 1, 5)], fields, min_accuracy=threshold).passed

    assert is_threshold_met(test_image_count=10, threshold=0.9)
    assert not is_threshold_met(test_image_count=1000, threshold=0.9)
    assert is_threshold_met(test_image_count=1000, threshold=0.7)


def test_json_has_the_decision_even_if_the_command_fails(run_report, cli, sample_export, tmp_path, capsys):
    run_report(min_accuracy=1)
    publish_flags = {"export": sample_export, "to": tmp_path / "stable"}
    for step, flags in (("gate", {}), ("publish", publish_flags)):
        capsys.readouterr()
        with pytest.raises(TrainyardError):
            cli(step, report=tmp_path / "report", json=True, **flags)
        decision = json.loads(capsys.readouterr().out)["decision"]
        assert decision["outcome"] == "rejected"
        assert "below the threshold" in decision["reasons"][0]


def test_invalid_class_thresholds_are_rejected(run_report_with_confusion):
    with pytest.raises(InputError, match="did you mean 'cat'"):
        run_report_with_confusion(PET_CLASSES, PET_CONFUSION_CELLS, class_floors="cats=0.5")
    for value in ("cat", "cat=80", "cat=0.5,dog", "cat=high"):
        with pytest.raises(InputError, match="class_floors"):
            ReportSettings.parse({"class_floors": value})


def test_confusion_matrix_of_many_classes_is_labeled_and_uses_subquadratic_memory(run_report_with_confusion, tmp_path):
    class_count = 5000
    cells = [(label, label, 2) for label in range(class_count)]
    cells += [(label, label - 1, 1) for label in range(1, class_count)]
    tracemalloc.start()
    run_report_with_confusion([f"class {label}" for label in range(class_count)], [*cells, (4000, 77, 9)])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < class_count**2  # a dense matrix needs at least one byte per cell
    matrix_html = (tmp_path / "report/report.html").read_text().partition('class="matrix"')[2]
    assert re.findall('<th title="(.*?)"', matrix_html)[:2] == ["class 4000", "class 77"]


@pytest.mark.parametrize(
    ("correct_count", "image_count", "expected"),
    [(2, 3, "67%"), (998, 999, ">99%"), (1, 999, "<1%"), (0, 5, "0%"), (937, 1000, "93.7%"), (9371, 10_000, "93.71%")],
)
def test_percentage_precision_depends_on_image_count(correct_count, image_count, expected):
    assert format_percentage(correct_count / image_count, image_count) == expected


def test_metric_is_not_rounded_across_its_threshold():
    check = ThresholdCheck(name="accuracy", value=179 / 200, floor=0.9, count=200)
    assert format_threshold_check(check) == "accuracy 89.5% is below the threshold of 90%"


@given(st.lists(st.floats(0, 1e7), min_size=1, max_size=4))
def test_scale_covers_values_with_distinct_nonnegative_ticks(values):
    scale = Scale(Axis("step", "{:.0f}".format, min_tick_interval=1), values, 0, 100)
    assert all(0 <= scale.to_coordinate(value) <= 100 for value in values)
    tick_values = [int(label) for _, label in scale.ticks]
    assert 2 <= len(set(tick_values)) == len(tick_values) <= 8
    assert tick_values[0] >= 0
