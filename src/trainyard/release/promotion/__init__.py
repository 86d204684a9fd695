"""Decides whether a candidate model may replace the production model."""
