"""Fixtures of the training integration tests."""

from functools import partial

import pytest

from tests.fixtures.training_builders import build_test_trainer


@pytest.fixture
def create_trainer(sample_data):
    """A function that takes recipe overrides, and returns a trainer for the sample dataset."""
    return partial(build_test_trainer, sample_data)
