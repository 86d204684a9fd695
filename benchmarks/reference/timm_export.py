"""Equivalent of timm's `onnx_export.py --check-forward`, which cannot override a network's image size."""

import sys

import timm
from timm.utils.onnx import onnx_export

model_name, image_size, checkpoint_path = sys.argv[1:]
model = timm.create_model(
    model_name, num_classes=10, img_size=int(image_size), checkpoint_path=checkpoint_path, exportable=True
)
onnx_export(
    model, f"{checkpoint_path}.onnx", input_size=(3, int(image_size), int(image_size)), batch_size=1, check_forward=True
)
