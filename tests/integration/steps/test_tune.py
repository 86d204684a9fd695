"""The tune step: search spaces, successive halving and the output that later steps read."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainyard
from tests.fixtures.commands import assert_same_state, run_command
from trainyard.errors import InputError, TrainingDivergedError, TrainyardError
from trainyard.release.formatting import find_recipe_differences
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.training import SearchRange, TuneSettings, parse_search_dimension
from trainyard.steps.tune_runner import run_tuning
from trainyard.storage import parse_storage_path
from trainyard.training.tuning.sampler import plan_rungs
from trainyard.training.tuning.search_space import SearchSpace

NETWORK = "tests.fixtures.networks:build_tiny_cnn"
TINY_RUN_OVERRIDES = [f"model={NETWORK}", "steps=40", "batch_size=16"]
GRID = {"optimizer.lr": [0.01, 0.02, 0.04, 0.08], "label_smoothing": [0, 0.1, 0.2]}


def build_search_space(search, recipe_name="sample"):
    parsed_search = TuneSettings.parse({"search": search}).search
    return SearchSpace(parsed_search, {}, lambda overrides: load_recipe(recipe_name, overrides))


def get_checkpoint_mtimes(tune_directory):
    return {path: path.stat().st_mtime_ns for path in tune_directory.glob("trials/*/checkpoints/*")}


@pytest.fixture
def run_fake_search(sample_data, tmp_path):
    """A function that runs a search without training: `compute_metric(recipe)` is each run's validation metric."""
    data = PrepareResult.model_validate_json((sample_data / "result.json").read_text())

    def run_fake_search(search, compute_metric, **flags):
        def fake_training(recipe, _run_directory):
            return TrainResult.model_construct(steps=recipe.steps, best_validation=compute_metric(recipe))

        settings = TuneSettings.parse({"search": search, "parallel": 1} | flags)
        output_directory = parse_storage_path(tmp_path / "out")
        return run_tuning(data, build_search_space(search), output_directory, settings, fake_training, 1)

    return run_fake_search


def test_output_links_to_best_run_and_extended_search_reuses_runs(sample_data, tmp_path):
    flags = {"data": sample_data, "recipe": "sample", "set": TINY_RUN_OVERRIDES}
    result = run_command("tune", **flags, search="optimizer.lr=1e-7,0.05,1e-6,1e30", out=tmp_path / "tuned")
    assert result.best_trial.values == {"optimizer.lr": "0.05"}
    assert [[run.steps for run in trial.runs] for trial in result.trials] == [[10, 40], [10, 40], [10], [10]]
    assert (result.trials[-1].values, result.trials[-1].runs[0].score) == ({"optimizer.lr": "1e30"}, None)

    run_command("train", **flags | {"set": [*TINY_RUN_OVERRIDES, "optimizer.lr=0.05"]}, out=tmp_path / "reference")
    moved_output = (tmp_path / "tuned").rename(tmp_path / "moved")
    assert_same_state(moved_output / result.best_trial.runs[-1].folder, tmp_path / "reference")
    evaluation = run_command("evaluate", data=sample_data, run=moved_output, network=NETWORK, out=tmp_path / "eval")
    assert evaluation.title.endswith("with optimizer.lr=0.05")
    assert "<code>optimizer.lr=1e-7</code>" in (moved_output / "report.html").read_text()

    initial_mtimes = get_checkpoint_mtimes(moved_output)
    extended_result = run_command("tune", **flags, search="optimizer.lr=1e-7,0.05,1e-6,1e30,1e-8", out=moved_output)
    assert extended_result.best_trial.runs == result.best_trial.runs
    assert initial_mtimes.items() < get_checkpoint_mtimes(moved_output).items()


def test_grid_of_twelve_costs_half_the_steps_and_last_rung_selects_best_trial(run_fake_search):
    def compute_metric(recipe):  # the optimal learning rate differs between the rungs
        optimal_learning_rate = 0.04 if recipe.steps == 200 else 0.02
        return 0.9 - abs(recipe.optimizer.lr - optimal_learning_rate) - recipe.label_smoothing * 0.15

    result = run_fake_search(GRID, compute_metric)
    assert len({str(trial.values) for trial in result.trials}) == 12
    assert (result.steps, result.full_steps) == (1200, 2400)
    assert [len(trial.runs) for trial in result.trials] == [2] * 3 + [1] * 9
    assert result.best_trial.runs[-1].score == max(trial.runs[-1].score for trial in result.trials[:3])
    assert result.best_trial.values == {"optimizer.lr": "0.02", "label_smoothing": "0"}


def test_promoted_trial_that_diverges_is_replaced_by_next_best(run_fake_search):
    def compute_metric(recipe):
        if recipe.steps == 200 and recipe.optimizer.lr == 0.08:
            raise TrainingDivergedError
        return recipe.optimizer.lr - recipe.label_smoothing / 100

    assert run_fake_search(GRID, compute_metric).best_trial.values == {"optimizer.lr": "0.04", "label_smoothing": "0"}


def test_search_fails_if_all_trials_diverge(run_fake_search, tmp_path):
    def raise_divergence(_recipe):
        raise TrainingDivergedError

    with pytest.raises(TrainyardError, match="every trial diverged"):
        run_fake_search(GRID, raise_divergence)
    assert not (tmp_path / "out/result.json").exists()


def test_trials_run_in_parallel_and_trial_without_capacity_is_retried(run_fake_search):
    barrier = threading.Barrier(3, timeout=120)
    failed_recipes = []

    def compute_metric(recipe):
        if recipe.steps == 50 and threading.current_thread() is not threading.main_thread():
            barrier.wait()
            if recipe.optimizer.lr == 0.08:
                failed_recipes.append(recipe)
                raise TrainyardError("too few workers were ready")
        return recipe.optimizer.lr - recipe.label_smoothing / 100

    result = run_fake_search(GRID, compute_metric, parallel=3)
    assert result.best_trial.values == {"optimizer.lr": "0.08", "label_smoothing": "0"}
    assert len(failed_recipes) == 3


def test_range_samples_keep_bounds_and_types_and_do_not_depend_on_parallelism(run_fake_search):
    search = "optimizer.lr=1e-3..1 augment.pad=0..4 label_smoothing=0..1"
    serial_result, parallel_result = (
        run_fake_search(search, lambda recipe: recipe.optimizer.lr, trials=24, parallel=count) for count in (1, 5)
    )
    assert serial_result.trials == parallel_result.trials
    learning_rates, pads, smoothings = zip(*(trial.values.values() for trial in serial_result.trials), strict=True)
    assert 1e-3 <= min(learning_rates) < 0.03 < 0.3 < max(learning_rates) <= 1
    assert {type(pad) for pad in pads} == {int}
    assert any(0 < smoothing < 1 for smoothing in smoothings)


def test_integer_range_yields_no_duplicate_trials(run_fake_search):
    result = run_fake_search("augment.pad=0..2", lambda _: 1)
    assert sorted(trial.values["augment.pad"] for trial in result.trials) == [0, 1, 2]


@given(st.integers(1, 1000), st.integers(1, 10**6))
def test_rungs_end_at_full_length_and_cost_no_more_than_exhaustive_search(trial_count, full_steps):
    rungs = plan_rungs(trial_count, full_steps)
    assert (rungs[0].trial_count, rungs[-1].step_fraction) == (trial_count, 1)
    assert len(rungs) == 1 or full_steps * rungs[0].step_fraction >= 10
    cost = sum(rung.trial_count * rung.step_fraction for rung in rungs)
    assert cost <= (trial_count / 2 if trial_count >= 8 and full_steps >= 40 else trial_count)


@pytest.mark.parametrize(
    ("text", "expected_dimension"),
    [
        ("0.1,0.2", ["0.1", "0.2"]),
        ("[0.1, 0.2, 0.1]", ["0.1", "0.2"]),
        ("[8,16],[16,32]", [["8", "16"], ["16", "32"]]),
        ("sgd,torch.optim:NAdam", ["sgd", "torch.optim:NAdam"]),
        ("1e-4..1e-1", SearchRange(1e-4, 0.1)),
        ("2/255..8/255", SearchRange(2 / 255, 8 / 255)),
        ("../a.pt,../b.pt", ["../a.pt", "../b.pt"]),
    ],
)
def test_search_dimension_parses_lists_and_ranges(text, expected_dimension):
    assert parse_search_dimension("key", text) == expected_dimension


def test_all_trials_use_one_metric_and_hold_out_validation_split():
    space = build_search_space("balance=none,sampling", recipe_name="quick")
    recipes = map(space.build_recipe, space.covering_samples)
    assert {(recipe.selection_metric, recipe.train_on) for recipe in recipes} == {("balanced", "train")}


def test_empty_search_defaults_to_learning_rate_range():
    assert build_search_space("").dimensions == {"optimizer.lr": SearchRange(0.02, 2)}


@pytest.mark.parametrize(
    ("search", "expected_message"),
    [
        ("optimizer.lr=0.1", "nothing to choose"),
        ("optimizer.lr=1..0.1", "from a lower number"),
        ("optimizer.lr=0.1, 0.2", "no space inside"),
        ("optimizer.lr=0.1,0.2 optimizer.lr=0.3,0.4", "given twice"),
        ("optimizer.rl=0.1,0.2", "did you mean 'optimizer.lr'"),
        ("label_smoothing=0,2", "with label_smoothing=2"),
        ("model.depth=8,9", "depth must be"),
        ("train_on=train,all", "train_on and select_by cannot be searched"),
        ("batch_size=8,16", "both set and searched"),
        ("adversary.epsilon=2/255,8/255", "different adversaries"),
        (f"seed={','.join(map(str, range(65)))}", "65 combinations"),
    ],
)
def test_invalid_search_is_rejected_before_training(search, expected_message, sample_data, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        trainyard.tune(data=sample_data, recipe="sample", set=["batch_size=4"], search=search, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=expected_message):
        trainyard.preflight(dataset="sample", recipe="sample", overrides="batch_size=4", search=search)


def test_recipe_differences_list_only_keys_that_affect_weights():
    override_sets = [{"optimizer": {"lr": 0.5}, "title": "Other"}, {"seed": 1}]
    recipes = [load_recipe("sample", overrides).model_dump(mode="json") for overrides in override_sets]
    assert find_recipe_differences([*recipes, None]) == [
        {"seed": 0, "optimizer.lr": 0.5},
        {"seed": 1, "optimizer.lr": 0.2},
        {},
    ]
