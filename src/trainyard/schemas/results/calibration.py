"""The calibration of a model's probabilities, which exports store as calibration.json."""

from pydantic import Field

from trainyard.storage.documents import FrozenModel


class TemperatureScaling(FrozenModel):
    """The conversion of logits to probabilities: `softmax((logits + logit_offsets) / temperature)`."""

    temperature: float = 1.0
    logit_offsets: list[float] = Field(default_factory=list)
    """One value per class, which restores the class prior that balanced training removed. Empty means all zero.

    The offsets affect only the probabilities: the predicted class is the argmax of the unmodified logits.
    """
    fitted: bool = False
    scores_are_probabilities: bool = False
    """Whether the model ends in a softmax, in which case the logarithms of its outputs are used as logits."""
