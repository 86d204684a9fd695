"""Renders the HTML templates, and provides the filters and modules that they use."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from trainyard.evaluation.confidence_interval import compute_wilson_interval
from trainyard.release import formatting
from trainyard.release.reports import charts, class_tables
from trainyard.schemas.formatting import format_percentage, format_setting_value, format_settings
from trainyard.schemas.settings.parsing import flatten_settings


def render_template(template_name: str, **variables: Any) -> bytes:
    """Render a template with `variables`. All values are HTML-escaped, and an undefined variable is an error."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainyard.release.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percentage": format_percentage,
        "format_ratio": _format_ratio,
        "format_interval": _format_confidence_interval,
        "format_integer": "{:,}".format,
        "format_count": formatting.format_count,
        "format_sentence": formatting.format_sentence,
        "format_threshold_check": formatting.format_threshold_check,
        "format_setting_value": format_setting_value,
        "format_settings": format_settings,
        "flatten_settings": flatten_settings,
        "encode_png_uri": _encode_png_uri,
        "encode_image_uri": _encode_image_uri,
        "encode_perturbation_uri": _encode_perturbation_uri,
    }
    environment.globals |= {"charts": charts, "class_tables": class_tables, "formatting": formatting}
    return environment.get_template(template_name).render(variables).encode()


def _format_ratio(count: int, total: int) -> str:
    return format_percentage(count / total, total) if total else "n/a"


def _format_confidence_interval(count: int, total: int) -> str:
    return " to ".join(format_percentage(round(bound, 9), total) for bound in compute_wilson_interval(count, total))


def _encode_png_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def _encode_image_uri(pixels: np.ndarray) -> str:
    """Encode `pixels`, of shape (C, H, W) with values in [0, 1], as a data URI."""
    rgb = pixels if len(pixels) == 3 else pixels[[0, 0, 0]]
    stream = io.BytesIO()
    Image.fromarray((rgb.transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8)).save(stream, "png")
    return _encode_png_uri(stream.getvalue())


def _encode_perturbation_uri(perturbation: np.ndarray) -> str:
    """Encode `perturbation` as a data URI, scaled so that zero is gray and its largest magnitude is black or white."""
    return _encode_image_uri(0.5 + perturbation / (2 * max(abs(perturbation).max(), 1e-12)))
