"""The predict step."""

from os import PathLike
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trainyard.schemas.results.predictions import PredictResult, encode_predict_csv
from trainyard.schemas.settings.model_steps import PredictSettings
from trainyard.steps.base import POSITIONAL, ModelArgument, PathOrUri, Step, resolve_optional_path


def _wrap_single_path(value: Any) -> Any:
    return [value] if isinstance(value, str | PathLike) else value


class Predict(PredictSettings, Step[PredictResult]):
    """Predict the class of each image, with its probability."""

    prints_file_content = True

    pictures: Annotated[tuple[PathOrUri, ...], BeforeValidator(_wrap_single_path), Field(min_length=1), POSITIONAL]
    """Image files, and directories or archives of images."""
    model: ModelArgument
    out: PathOrUri = ""
    """The `.csv` file to write, or a directory for the CSV file and the result. Unset: the command prints the CSV."""

    def compute_result(self) -> PredictResult:
        from trainyard.release.prediction.predict import predict_images

        sources = list(map(str, self.pictures))
        return predict_images(
            str(self.model), sources, resolve_optional_path(self.out), self.extract_settings(PredictSettings)
        )

    @classmethod
    def format_result(cls, result: PredictResult, output_uri: str) -> list[str]:
        if output_uri:
            return [f"the predictions for {len(result.predictions):,} images are in {output_uri}"]
        return [encode_predict_csv(result.predictions).decode().removesuffix("\n")]
