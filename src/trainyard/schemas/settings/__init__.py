"""Declarations of all settings. Flags, validation and docs/settings.md derive from their types and docstrings."""
