"""Text formatting of percentages and setting values."""

import json
from collections.abc import Mapping
from typing import Any

from trainyard.storage.redaction import redact_settings

_MAX_DECIMALS = 2


def format_percentage(fraction: float, count: int | None) -> str:
    """Format `fraction` as a percentage with no more decimals than a sample of `count` images can resolve.

    Only exactly 0 and 1 print as 0% and 100%. A fraction that would round to either gets a `<` or `>` prefix.
    """
    decimals = min(max(len(str(count)) - 3, 0), _MAX_DECIMALS) if count else _MAX_DECIMALS
    resolution = 10 ** -(decimals + 2)
    if 0 < fraction <= resolution / 2:
        return f"<{resolution:.{decimals}%}"
    if 1 - resolution / 2 <= fraction < 1:
        return f">{1 - resolution:.{decimals}%}"
    return f"{fraction:.{decimals}%}"


def format_settings(values: Mapping[str, Any]) -> str:
    """Format `values` as space-separated `key=value` pairs, in the syntax of overrides and without credentials."""
    return " ".join(f"{key}={format_setting_value(value)}" for key, value in redact_settings(values).items())


def format_setting_value(value: object) -> str:
    """Return a string unchanged, and format any other value as compact JSON without quotes."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")
