"""The recipe key `compile`, tested with the CPU backend of `torch.compile`."""

import shutil

import pytest
import torch
from torch import nn

from tests.fixtures.training_builders import build_test_trainer
from trainyard.errors import InputError
from trainyard.training import step_executor
from trainyard.training.worker_group import WorkerGroup


class DoubleIfCompiled(nn.Sequential):
    """Equals `AlwaysDouble` only when compiled, so that a comparison proves that compilation took place."""

    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(3072, num_classes), nn.BatchNorm1d(num_classes))

    def forward(self, pixels):
        return super().forward(pixels) * (2 if torch.compiler.is_compiling() else 1)


class AlwaysDouble(DoubleIfCompiled):
    def forward(self, pixels):
        return nn.Sequential.forward(self, pixels) * 2


def train_two_steps(data_directory, class_name, *overrides):
    model_override = f"model=tests.unit.training.test_compilation:{class_name}"
    trainer = build_test_trainer(data_directory, model_override, "optimizer.lr=0.01", *overrides)
    trainer.configure_execution(trainer.dtype)
    for _ in range(2):
        trainer.train_step(WorkerGroup())
    return trainer.state.named_tensors


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_compiled_steps_match_eager_steps(sample_data):
    compiled_state = train_two_steps(sample_data, "DoubleIfCompiled", "compile=always")
    torch.testing.assert_close(compiled_state, train_two_steps(sample_data, "AlwaysDouble"), rtol=1e-4, atol=1e-4)


def test_compiler_failure_falls_back_to_eager_unless_compile_is_always(sample_data, monkeypatch):
    def raise_compiler_error(_pixels):
        raise RuntimeError("no C compiler found")

    eager_state = train_two_steps(sample_data, "AlwaysDouble")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compiler_error)
    monkeypatch.setattr(step_executor, "should_compile", lambda *_: True)
    torch.testing.assert_close(train_two_steps(sample_data, "AlwaysDouble"), eager_state, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"no C compiler found.*compile=never"):
        train_two_steps(sample_data, "AlwaysDouble", "compile=always")
