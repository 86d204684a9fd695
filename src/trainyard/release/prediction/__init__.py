"""Classifies image files directly, without a prepared data set."""
