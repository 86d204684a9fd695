import numpy as np
import pytest
from PIL import Image

from tests.fixtures.commands import run_command
from trainyard.models.loading.loader import load_model
from trainyard.schemas.settings.model_steps import ModelSettings


@pytest.fixture(scope="session")
def brightness_data(tmp_path_factory):
    """A prepared dataset of 8x8 images in the classes dark and light."""
    directory = tmp_path_factory.mktemp("brightness")
    rng = np.random.default_rng(0)
    for split in ("train", "validation", "test"):
        for class_name, min_value in (("dark", 30), ("light", 150)):
            class_directory = directory / "source" / split / class_name
            class_directory.mkdir(parents=True)
            for index in range(12):
                image = Image.fromarray(rng.integers(min_value, min_value + 70, (8, 8, 3), np.uint8))
                image.save(class_directory / f"{index}.png")
    run_command("prepare", dataset="folder", source=directory / "source", out=directory / "data")
    return directory / "data"


@pytest.fixture
def load_reference():
    """A function that loads a model reference with the image shape and classes of `brightness_data`."""
    return lambda reference, **settings: load_model(
        str(reference), ModelSettings.parse(settings), (3, 8, 8), ["dark", "light"]
    )
