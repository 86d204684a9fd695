"""Runs any model for predict in PyTorch, with the evaluate step's evaluator."""

from collections.abc import Iterable

import numpy as np
import torch

from trainyard.evaluation.evaluator import Evaluator
from trainyard.models.loading.loader import load_standalone_model
from trainyard.release.prediction.classifier import ImageClassifier, LogitsCallback
from trainyard.runtime.device import initialize_device
from trainyard.runtime.device_transfer import transfer_module
from trainyard.schemas.settings.model_steps import PredictSettings

#: With fewer images, optimizing the model for inference takes longer than it saves.
_MIN_IMAGES_FOR_OPTIMIZATION = 256


def load_torch_classifier(reference: str, settings: PredictSettings, image_count: int) -> ImageClassifier:
    model = load_standalone_model(reference, settings)
    device = initialize_device(settings.device)
    should_optimize = image_count >= _MIN_IMAGES_FOR_OPTIMIZATION and not model.is_stochastic
    evaluator = Evaluator(transfer_module(model.module, device), device, torch.float32, optimize_model=should_optimize)

    def run_batches(batches: Iterable[np.ndarray], on_logits: LogitsCallback) -> None:
        # The evaluator requires labels, but its metrics are not used.
        chunks = ((torch.from_numpy(images), torch.zeros(len(images), dtype=torch.int64)) for images in batches)
        evaluator.evaluate_chunks(chunks, lambda _images, _labels, logits: on_logits(logits.cpu().numpy()))

    preprocessing = model.checkpoint.metadata.served_preprocessing
    return ImageClassifier(
        run_batches, model.spec.classes, preprocessing, model.temperature_scaling, model.info, model.warnings
    )
