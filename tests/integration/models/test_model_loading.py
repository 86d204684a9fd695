"""Loading of each kind of model reference."""

import pytest
import safetensors.torch
import torch

from tests.fixtures import networks
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.loading.loader import load_model_for_dataset
from trainyard.schemas.settings.model_steps import ModelSettings
from trainyard.storage import parse_storage_path

TINY_NETWORK = "tests.fixtures.networks:build_tiny_cnn"
CUSTOM_NETWORK_SETTINGS = {"network": TINY_NETWORK, "mean": "0.5,0.4,0.3", "std": "0.25"}


@pytest.fixture
def load_reference(sample_data):
    """A function that loads a model reference for `sample_data`. It overrides the fixture in conftest.py."""
    return lambda reference, **settings: load_model_for_dataset(
        str(reference), ModelSettings.parse(settings), PreparedDataset(parse_storage_path(sample_data)).metadata
    )


def test_run_checkpoint_evaluation_and_export_load_same_weights(
    load_reference, sample_run, sample_evaluation, sample_export
):
    step = load_reference(sample_evaluation).checkpoint.metadata.step
    references = [
        sample_run,
        next(sample_run.glob(f"checkpoints/*0{step}.*")),
        sample_evaluation,
        sample_export,
        sample_export / "model.safetensors",
    ]
    assert len({load_reference(reference).checkpoint.digest for reference in references}) == 1


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize(
    "save_state",
    [
        safetensors.torch.save_file,
        torch.save,
        lambda state, file: torch.save({"epoch": 3, "state_dict": state}, file),
    ],
)
def test_state_dict_loads_with_any_wrapper_prefix(load_reference, tmp_path, prefix, save_state):
    original, pixels = networks.build_seeded_model(), torch.rand(3, 3, 32, 32)
    save_state({prefix + name: tensor for name, tensor in original.state_dict().items()}, tmp_path / "weights")
    expected = original((pixels - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25)
    assert torch.equal(load_reference(tmp_path / "weights", **CUSTOM_NETWORK_SETTINGS).module(pixels), expected)


@pytest.mark.parametrize(
    ("transform_state", "settings", "message"),
    [
        (
            lambda state: {name: state[name] for name in list(state)[1:]},
            CUSTOM_NETWORK_SETTINGS,
            r"1 missing \(0.weight\)",
        ),
        (lambda state: state | {"extra": torch.zeros(1)}, CUSTOM_NETWORK_SETTINGS, r"1 unexpected \(extra\)"),
        (dict, CUSTOM_NETWORK_SETTINGS | {"network_options": "width=4"}, "with a different shape"),
        (dict, {"network": TINY_NETWORK}, "--mean and --std"),
        (dict, CUSTOM_NETWORK_SETTINGS | {"mean": "125.3"}, "rather than 0 to 255"),
        (lambda _: networks.build_seeded_model(), CUSTOM_NETWORK_SETTINGS, "needs code to load is rejected"),
    ],
)
def test_incompatible_state_dict_is_rejected(load_reference, tmp_path, transform_state, settings, message):
    torch.save(transform_state(networks.build_seeded_model().state_dict()), tmp_path / "weights")
    with pytest.raises(InputError, match=message):
        load_reference(tmp_path / "weights", **settings)


def test_custom_code_in_artifact_runs_only_when_caller_names_it(load_reference, run_training, tmp_path, monkeypatch):
    run_training()
    assert load_reference(tmp_path / "run", network=TINY_NETWORK).checkpoint.metadata.step in (4, 8, 12)
    monkeypatch.setattr(networks, "build_tiny_cnn", lambda: pytest.fail("the custom code was executed"))
    with pytest.raises(InputError, match=f"--network {TINY_NETWORK}"):
        load_reference(tmp_path / "run")


def test_function_reference_loads_as_model(load_reference):
    pixels = torch.rand(2, 3, 32, 32)
    assert torch.equal(
        load_reference("tests.fixtures.networks:build_seeded_model").module(pixels),
        networks.build_seeded_model()(pixels),
    )
    with pytest.raises(InputError, match="cannot import"):
        load_reference("tests.fixtures.networks:missing")
