"""Fixtures for the tests of `trainyard.data`."""

import pytest

from trainyard.data.preparation import prepare_dataset
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.runtime.progress import configure_logging
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path


@pytest.fixture
def run_prepare(tmp_path):
    """Return a function that prepares `source` into `tmp_path / out` and opens the output."""

    def run_prepare(dataset, source, out="prepared", **settings):
        configure_logging()
        output_path = parse_storage_path(tmp_path / out)
        prepare_dataset(output_path, PrepareSettings.parse({"dataset": dataset, "source": source, **settings}))
        return PreparedDataset(output_path)

    return run_prepare
