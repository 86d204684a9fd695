"""Measures the accuracy, calibration and adversarial robustness of models, and selects checkpoints."""
