"""Optimizer classes that a recipe references by name."""

import copy
import sys

import pytest
import torch
from torch.nn import functional

from tests.fixtures.commands import assert_same_state, load_final_checkpoint
from tests.fixtures.training_builders import build_test_trainer, load_batch_at, simulate_interruption
from trainyard.errors import InputError
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.schemas.settings.pipeline import PipelineParameters
from trainyard.schemas.settings.recipe import Recipe
from trainyard.steps.pipeline_planning import plan_pipeline
from trainyard.training.worker_group import WorkerGroup

FIXTURE_MODULE = "tests.fixtures.custom_optimizers"


def run_preflight(overrides):
    parameters = PipelineParameters.parse({"dataset": "sample", "recipe": "sample", "overrides": overrides})
    return plan_pipeline(parameters, None)


def assert_matches_reference_loop(data_directory, overrides, create_optimizers):
    """Compare four steps with a plain PyTorch loop that uses `create_optimizers(matrices, vectors)`."""
    base_overrides = ["model={name: mlp, hidden: 8}", "steps=4", "schedule={kind: linear, warmup: 0}"]
    trainer = build_test_trainer(data_directory, *base_overrides, "optimizer.lr=0.01", *overrides)
    reference = copy.deepcopy(trainer.model)
    matrices, vectors = ([tensor for tensor in reference.parameters() if tensor.ndim == ndim] for ndim in (2, 1))
    optimizers = create_optimizers(matrices, vectors)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 4) for optimizer in optimizers]
    for step in range(4):
        pixels, labels = load_batch_at(trainer.data_loader, 16 * step, 16 * step + 16)
        reference.zero_grad()
        functional.cross_entropy(reference(pixels), labels).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        trainer.train_step(WorkerGroup())
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "class_name",
    ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
def test_torch_optim_class_matches_reference_loop(sample_data, class_name):
    options = {} if class_name == "Rprop" else {"weight_decay": 0.1}

    def create_optimizers(matrices, vectors):
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        return [getattr(torch.optim, class_name)(groups, lr=0.01, **options)]

    overrides = [f"optimizer.name=torch.optim:{class_name}", f"optimizer.weight_decay={options.get('weight_decay', 0)}"]
    assert_matches_reference_loop(sample_data, overrides, create_optimizers)


def test_group_with_optimizer_class_uses_class_defaults_beside_builtin_rule(sample_data):
    def create_optimizers(matrices, vectors):
        return [
            torch.optim.SGD(matrices, 0.01, momentum=0.9, nesterov=True, weight_decay=5e-4),
            torch.optim.NAdam(vectors, betas=(0.5, 0.9)),
        ]

    override = "optimizer.groups.biases={match: '*.bias', name: 'torch.optim:NAdam', betas: [0.5, .9]}"
    assert_matches_reference_loop(sample_data, [override], create_optimizers)


def test_weight_decay_is_added_to_gradient_if_class_lacks_option(sample_data):
    def create_optimizers(matrices, vectors):
        for matrix in matrices:
            matrix.register_hook(lambda gradient, matrix=matrix: gradient + 2 * matrix.detach())
        return [torch.optim.Rprop([*matrices, *vectors], 0.01, etas=(0.4, 1.1))]

    overrides = ["optimizer.name=torch.optim:Rprop", "optimizer.weight_decay=2", "optimizer.etas=0.4,1.1"]
    assert_matches_reference_loop(sample_data, overrides, create_optimizers)


def test_optimizer_options_round_trip_through_stored_recipe():
    overrides = ["optimizer=torch.optim:Adam", "optimizer.betas=.8,0.90", "optimizer.amsgrad=True"]
    recipe = load_recipe("sample", parse_pairs(overrides))
    assert recipe.optimizer.options == {"weight_decay": 5e-4, "betas": [0.8, 0.9], "amsgrad": True}
    assert Recipe.parse_stored(recipe.model_dump(mode="json")).optimizer.options == recipe.optimizer.options


@pytest.mark.parametrize("reference", ["torch.optim:NAdam", f"{FIXTURE_MODULE}:HeterogeneousStateOptimizer"])
def test_run_with_optimizer_class_resumes_bit_identically(run_training, tmp_path, reference):
    overrides = [f"optimizer.name={reference}", "optimizer.lr=0.01", "weight_average=0.5", "clip_norm=1", "shards=2"]
    run_training(*overrides, out="reference")
    run_training(*overrides)
    simulate_interruption(tmp_path / "run")
    run_training(*overrides)
    assert_same_state(tmp_path / "reference", tmp_path / "run")
    assert "trainer/optimizer0/outline" in load_final_checkpoint(tmp_path / "run").tensors


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "optimizer.name=torch.optim:NAdam",
            "model=tests.fixtures.networks:build_nan_network",
            "model.probability=0.3",
        ],
        [f"optimizer.name={FIXTURE_MODULE}:NonFiniteUpdateOptimizer", "optimizer.momentum=0.9"],
    ],
    ids=["non_finite_gradient", "non_finite_update"],
)
def test_non_finite_step_changes_only_drop_counters(create_trainer, overrides):
    trainer = create_trainer("optimizer.lr=0.01", "steps=20", "weight_average=0.5", *overrides)
    for _ in range(20):
        before = trainer.state.copy_to_host_async()()
        trainer.train_step(WorkerGroup())
        after = trainer.state.copy_to_host_async()()
        changed_names = {name for name in after if name not in before or not torch.equal(before[name], after[name])}
        if after["trainer/drops"][0] > before["trainer/drops"][0]:
            assert changed_names == {"trainer/drops"}
    assert 0 < trainer.state.drop_counts[0] < 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.name=torch.optim:LBFGS", "needs a closure"),
        ("optimizer.name=torch.optim:SparseAdam", "does not support dense gradients"),
        ("optimizer.name=torch.optim:Muon", "only supports 2D"),
        ("optimizer.name=torch.optim:NAdam optimizer.beta=0.9", "no option 'beta': did you mean 'betas'"),
        ("optimizer.name=torch.optim:NAdam optimizer.momentum=0.8", "no option 'momentum'"),
        ("optimizer.name=torch.optim:NAdam optimizer.betas=0.9,2", "Invalid beta"),
        ("optimizer.name=torch.optim:NAdam strategy=local-sgd", "use all-reduce"),
        ("optimizer.name=torch.optim:Nadam", "did you mean 'NAdam'"),
        ("optimizer.name=nadam", "did you mean 'torch.optim:NAdam'"),
        ("optimizer.name=no_such_module:Lion", "no_such_module"),
        (f"optimizer.name={FIXTURE_MODULE}:UnsavedStateOptimizer", "after its state is saved and loaded"),
        (f"optimizer.name={FIXTURE_MODULE}:UnserializableStateOptimizer", "contains a Generator"),
        ("optimizer.name=torch.optim:NAdam optimizer.wd=0.1", "did you mean 'optimizer.weight_decay'"),
        ("optimizer.name=adamw optimizer.betas=0.9", "expected two numbers"),
        ("optimizer.betas=0.9,0.99", "do not apply to sgd"),
        ("optimizer.name=adamw optimizer.amsgrad=true", "unknown key"),
        ("clip_norm=1 strategy.name=sync-servers strategy.servers=2", "on one server"),
    ],
)
def test_preflight_rejects_invalid_optimizer_settings(overrides, message):
    with pytest.raises(InputError, match=message):
        run_preflight(overrides)


CUSTOM_MODULE_SOURCE = """import torch
def optimizer(parameters, lr): return torch.optim.SGD(parameters, 1 * lr)
def loss(logits, labels): return 1 * torch.nn.functional.cross_entropy(logits, labels)
def transform(): return lambda image: 1 * image
"""


@pytest.mark.parametrize(
    ("key", "function_name"), [("optimizer.name", "optimizer"), ("loss", "loss"), ("augment.transform", "transform")]
)
def test_editing_custom_code_changes_fingerprint_and_prevents_resume(
    run_training, tmp_path, monkeypatch, key, function_name
):
    reference = f"edited_{function_name}:{function_name}"
    override = f"{key}={reference}"
    module_path = tmp_path / f"edited_{function_name}.py"
    module_path.write_text(CUSTOM_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    original_fingerprint = run_preflight(override).model_fingerprint
    run_training(override)
    simulate_interruption(tmp_path / "run")

    module_path.write_text(CUSTOM_MODULE_SOURCE.replace("1 *", "1.0 *"))
    del sys.modules[module_path.stem]  # a resumed run starts in a new process

    assert run_preflight(override).model_fingerprint != original_fingerprint
    with pytest.raises(InputError, match=f"cannot be resumed: the code of {reference} has changed"):
        run_training(override)
