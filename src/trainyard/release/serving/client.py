"""Classifies images with an inference server that has loaded the model repository in this directory.

    python client.py http://localhost:8000 cat.jpg dog.png

The script uses the Open Inference Protocol over HTTP, and needs only NumPy and Pillow.
"""

import argparse
import json
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from PIL import UnidentifiedImageError

MIN_PROBABILITY = 1e-30
_TIMEOUT_SECONDS = 60


def compute_probabilities(scores: np.ndarray, calibration: Mapping[str, Any]) -> np.ndarray:
    """Convert the model's `scores`, of shape (N, classes), with `calibration`, the content of calibration.json.

    The predicted class is the argmax of `scores`. For a rare class, it may not have the highest probability.
    """
    logits = scores.astype(np.float64)
    if calibration["scores_are_probabilities"]:
        logits = np.log(logits.clip(min=MIN_PROBABILITY))
    logits += calibration.get("logit_offsets") or 0
    weights = np.exp((logits - logits.max(1, keepdims=True)) / calibration["temperature"])
    return weights / weights.sum(1, keepdims=True)


class Client:
    """A client for the version that is loaded at construction. Other versions may have other classes or input sizes."""

    def __init__(self, url: str, repository: Path, headers: Mapping[str, str] | None = None) -> None:
        base_url = url if "://" in url else f"http://{url}"
        self._model_url = f"{base_url.rstrip('/')}/v2/models/model"
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self.version = max(map(int, self._send_request("")["versions"]))
        directory = _find_version_directory(repository, self.version)
        # An import would create a __pycache__ directory, which Triton would try to load as a model.
        self._load_image = runpy.run_path(str(directory / "preprocess.py"))["load_picture"]
        self._classes, self._preprocessing, self._calibration = (
            json.loads((directory / f"{name}.json").read_bytes())
            for name in ("classes", "preprocessing", "calibration")
        )

    def classify(self, image: str | Path | bytes) -> dict[str, Any]:
        """Return the `label`, `probability` and model `version` for an image file's path or content."""
        pixels = self._load_image(image, self._preprocessing)[None].astype(np.float32) / 255
        tensor = {"name": "pixels", "datatype": "FP32", "shape": pixels.shape, "data": pixels.ravel().tolist()}
        body = {"inputs": [tensor], "outputs": [{"name": "scores"}]}
        response = self._send_request(f"/versions/{self.version}/infer", body)
        scores = np.reshape(response["outputs"][0]["data"], (1, -1))
        index = scores.argmax()
        probability = float(compute_probabilities(scores, self._calibration)[0, index])
        return {"label": self._classes[index], "probability": probability, "version": self.version}

    def _send_request(self, path: str, body: object = None) -> Any:
        request = Request(self._model_url + path, json.dumps(body).encode() if body else None, self._headers)
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            details = error.read().decode(errors="replace")
            raise OSError(f"the server returned status {error.code}: {details:.300}") from None


def _find_version_directory(repository: Path, version: int) -> Path:
    """Return the directory that holds the preprocessing script and the JSON files of `version`."""
    directory = repository / "model" / str(version)
    if (directory / "calibration.json").exists():
        return directory
    # A version from trainyard 0.1 lacks these files, so they are in the repository's root while it is current.
    if (repository / "model" / f"labels-{version}.txt").exists():
        return repository
    raise OSError(f"the server has version {version}, and {repository} does not: copy the published location again")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print one line of JSON for each image.")
    parser.add_argument("url", help="the server's URL, as in http://localhost:8000")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--header", action="append", default=[], help="a request header, as in 'Host: pets.example'")
    arguments = parser.parse_args()
    headers = {name: value.strip() for name, _, value in (header.partition(":") for header in arguments.header)}
    try:
        client = Client(arguments.url, Path(__file__).parent, headers)
    except OSError as error:
        sys.exit(f"the model cannot be used: {error}")
    for path in arguments.images:
        try:
            print(json.dumps({"file": path, **client.classify(path)}))
        except UnidentifiedImageError:
            sys.exit(f"{path} is not an image")
        except OSError as error:
            sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
