"""Loading of models from checkpoints, state dicts, ONNX files and torch.export programs."""
