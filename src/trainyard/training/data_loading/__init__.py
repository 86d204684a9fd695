"""Batch sampling, loading and augmentation."""
