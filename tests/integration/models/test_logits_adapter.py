"""`LogitsAdapter` returns one logit per class for any output structure, including networks with lazy layers."""

import pytest
import torch

from trainyard.errors import InputError
from trainyard.evaluation.data_leakage import NO_TRAINING_RECORD_WARNING
from trainyard.models.architectures.builder import validate_model_shapes
from trainyard.models.loading.loaded_model import STOCHASTIC_MODEL_WARNING

NONSTANDARD_NETWORKS = [
    "SqueezingNetwork",
    "UnflattenedOutputNetwork",
    "SingleLogitNetwork",
    "SingleProbabilityNetwork",
    "NestedOutputNetwork",
    "DictOutputNetwork",
    "NamedTupleOutputNetwork",
    "AuxiliaryOutputNetwork",
    "build_lazy_network",
    "DeferredLayerNetwork",
]


@pytest.mark.parametrize("name", NONSTANDARD_NETWORKS)
def test_nonstandard_network_can_be_trained_evaluated_and_attacked(cli, run_training, brightness_data, tmp_path, name):
    network = f"tests.fixtures.external_networks:{name}"
    overrides = ["steps=20", "batch_size=8", "checkpoint_every=20", "optimizer.lr=0.2", "precision=fp32"]
    run_training(f"model={network}", *overrides, data=brightness_data)
    flags = {"data": brightness_data, "network": network}
    evaluation = cli("evaluate", run=tmp_path / "run", out=tmp_path / "evaluation", **flags)
    assert (evaluation.accuracy, evaluation.warnings) == (1, [])
    attack_result = cli(
        "attack", model=tmp_path / "evaluation", attack="pgd", epsilon=0.6, limit=1, out=tmp_path / "attack", **flags
    )
    assert (attack_result.clean_correct, attack_result.results[0].robust_correct) == (1, 0)


def test_sigmoid_output_becomes_probability_of_second_class(load_reference):
    model, pixels = (
        load_reference("tests.fixtures.external_networks:SingleProbabilityNetwork").module,
        torch.rand(3, 3, 8, 8),
    )
    torch.testing.assert_close(model(pixels).softmax(1)[:, 1], model.network(pixels))


def test_invalid_output_shape_is_rejected(load_reference):
    with pytest.raises(InputError, match=r"2 logits per image.* returns \(3, 3, 8, 8\)"):
        load_reference("tests.fixtures.external_networks:ImageOutputNetwork")
    with pytest.raises(InputError, match="gives 2 scores per image, but the data has 3 classes"):
        validate_model_shapes(
            load_reference("tests.fixtures.external_networks:SingleLogitNetwork").module, (3, 8, 8), 3
        )


@pytest.mark.parametrize("source", ["torch", "numpy", "python"])
def test_stochastic_model_is_flagged_and_evaluated_reproducibly(cli, brightness_data, tmp_path, source):
    flags = {"run": "tests.fixtures.external_networks:NoisyNetwork", "network_options": f"source={source}"}
    first, second = (cli("evaluate", data=brightness_data, out=tmp_path / "evaluation", **flags) for _ in range(2))
    assert (first.checkpoints, first.confusion) == (second.checkpoints, second.confusion)
    assert (first.model.random, first.warnings) == (True, [STOCHASTIC_MODEL_WARNING, NO_TRAINING_RECORD_WARNING])


def test_unused_random_sample_does_not_flag_model_as_stochastic(load_reference):
    assert not load_reference("tests.fixtures.external_networks:UnusedRandomnessNetwork").is_stochastic
