"""Runs every built-in recipe through all pipeline steps, with a reduced model size and run length."""

import numpy as np
import pytest
from PIL import Image

from trainyard.schemas.recipes import BUILTIN_RECIPES, load_recipe

SHORT_RUN_OVERRIDES = ["steps=2", "batch_size=4", "checkpoint_every=2", "validate_every=2", "optimizer.lr=1e-3"]
SLOW_RECIPES = ("inception", "capsules-smallnorb")
SMALL_MODEL_OVERRIDES = {
    "speednet": ["model.widths=24,24"],
    "capsules": ["model.widths=8,2,2,2"],
    "timm/inception_v3.tf_in1k": ["resize=75", "init.weights="],
    "timm/resnet18": ["model=timm/test_resnet"],
    "timm/vit_small_patch14_dinov2.lvd142m": ["model=timm/test_vit", "resize=32", "init.weights="],
    "timm/resnet18.a1_in1k": ["resize=48", "init.weights="],
}


def get_small_model_overrides(model_settings):
    if model_settings.name == "resnet":
        depth = 11 if model_settings.model_extra.get("block") == "bottleneck" else 8
        return [f"model.depth={depth}", "model.width=1", "model.stages=3"]
    return SMALL_MODEL_OVERRIDES.get(model_settings.name, [])


@pytest.mark.parametrize(
    "recipe_name",
    [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_RECIPES else name for name in BUILTIN_RECIPES],
)
def test_builtin_recipe_completes_all_pipeline_steps(cli, tmp_path, recipe_name):
    rng = np.random.default_rng(0)
    image_shape = (48, 48) if "norb" in recipe_name else (32, 32, 3)
    for index in range(18):
        class_directory = tmp_path / f"images/{index % 3}"
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=image_shape, dtype=np.uint8)).save(class_directory / f"{index}.png")
    data_path, run_path, evaluation_path, attack_path, export_path = (
        tmp_path / name for name in ("data", "run", "evaluation", "attack", "export")
    )
    overrides = [*SHORT_RUN_OVERRIDES, *get_small_model_overrides(load_recipe(recipe_name).model)]

    cli("prepare", dataset="folder", source=tmp_path / "images", out=data_path)
    training = cli("train", data=data_path, recipe=recipe_name, set=overrides, out=run_path)
    evaluation = cli("evaluate", data=data_path, run=run_path, out=evaluation_path)
    attack = cli("attack", data=data_path, model=evaluation_path, attack="pgd", steps=1, out=attack_path)
    export = cli("export", model=evaluation_path, out=export_path)
    report = cli("report", evaluation=evaluation_path, attack=attack_path, export=export_path, out=tmp_path / "report")

    assert (training.steps, training.dropped_steps) == (2, 0)
    assert attack.clean_correct / attack.count == evaluation.accuracy == report.accuracy
    assert "model.onnx" in export.largest_difference
