"""Checkpoint serialization, selection and retention."""
