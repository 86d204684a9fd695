"""Inference of labels and splits from directory layouts, label tables and class name files."""
