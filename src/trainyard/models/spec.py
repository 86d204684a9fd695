"""The serializable specification from which a model is rebuilt."""

from typing import Any, Literal

from pydantic import Field

from trainyard.schemas.settings.registry import MODEL_ZOO_PREFIXES
from trainyard.storage.documents import FrozenModel

#: Channels, height and width.
Shape = tuple[int, int, int]


class ModelSpec(FrozenModel):
    """A model's architecture and preprocessing layers. The field names are keys of the checkpoint format."""

    network: str
    options: dict[str, Any] | None  # None if `network` is a function that returns a trained model
    image_shape: Shape
    classes: list[str]
    standardise: Literal["channel", "image", "none"] = "none"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    crop: float = 1  # fraction of the height and width that the center crop keeps
    resize: int | None = None
    smooth: bool = False  # whether `resize` downsamples with antialiasing; always False in format 1
    arguments: dict[str, Any] = Field(default_factory=dict)  # for a function that returns a trained model
    one_logit: bool = False  # whether the network has a single output for two classes

    @property
    def cropped_shape(self) -> Shape:
        channels, height, width = self.image_shape
        return channels, max(1, round(height * self.crop)), max(1, round(width * self.crop))

    @property
    def input_shape(self) -> Shape:
        """The image shape after preprocessing. Model zoo networks and their pretrained weights require RGB."""
        channels, height, width = self.cropped_shape
        expands_to_rgb = channels == 1 and (self.network.startswith(MODEL_ZOO_PREFIXES) or len(self.mean) == 3)
        return 3 if expands_to_rgb else channels, self.resize or height, self.resize or width
