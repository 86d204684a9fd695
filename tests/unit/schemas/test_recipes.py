"""Recipe parsing, inheritance, overrides and error messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainyard.errors import InputError
from trainyard.schemas.recipes import BUILTIN_RECIPES, load_recipe, resolve_recipe_candidates
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.base import find_equivalent_key, list_dotted_keys
from trainyard.schemas.settings.foreign_keys import FOREIGN_KEY_NAMES
from trainyard.schemas.settings.parsing import parse_pairs, parse_yaml
from trainyard.schemas.settings.pipeline import parse_section_overrides
from trainyard.schemas.settings.recipe import Recipe
from trainyard.training.plan import TrainingPlan, resolve_recipe

RECIPE_YAML = "title: Mine\nmodel: {name: resnet, depth: 20}\nsteps: 200\nseed: 10\noptimizer:\n  lr: 0.001\n"


def load_recipe_file(tmp_path, content):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_recipe(load_recipe(str(path)), 1)


def load_with_overrides(name, *pairs):
    return resolve_recipe(load_recipe(name, parse_pairs(pairs)), 1)


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_every_builtin_recipe_accepts_common_overrides(name):
    recipe = load_with_overrides(name, "steps=70", "batch_size=8", "seed=3", "precision=fp32", "checkpoint_every=20")
    assert (recipe.compute_total_steps(1000), recipe.batch_size, recipe.seed, recipe.precision) == (70, 8, 3, "fp32")


@pytest.mark.parametrize(
    "variant",
    [
        RECIPE_YAML.encode("utf-8-sig"),
        RECIPE_YAML.encode("utf-16"),
        RECIPE_YAML.replace("\n", "\r\n"),
        "\n\n---\n" + RECIPE_YAML.replace("\n", "  \n\n"),
        RECIPE_YAML.replace("0.001", "1e-3"),
        RECIPE_YAML.replace("0.001", "1/1000"),
        RECIPE_YAML.replace("200", "200.0"),
        RECIPE_YAML.replace("200", "2e2"),
        RECIPE_YAML.replace("seed: 10", "seed: 010"),
        RECIPE_YAML.replace("depth: 20", "depth: '20'"),
    ],
    ids=[
        "utf8_bom",
        "utf16",
        "crlf",
        "whitespace",
        "exponent",
        "ratio",
        "float_steps",
        "exponent_steps",
        "leading_zero",
        "quoted_number",
    ],
)
def test_encoding_and_number_syntax_do_not_change_the_recipe(tmp_path, variant):
    assert load_recipe_file(tmp_path, variant) == load_recipe_file(tmp_path, RECIPE_YAML)


@pytest.mark.parametrize("title", ["no", "1.10", "2027-01-02", "007"])
def test_title_is_not_converted_by_yaml_implicit_typing(tmp_path, title):
    assert load_recipe_file(tmp_path, RECIPE_YAML.replace("Mine", title)).title == title


@pytest.mark.parametrize(
    ("pair", "error_pattern"),
    [
        ("stpes=3", "did you mean 'steps'"),
        ("lr=0.1", "did you mean 'optimizer.lr'"),
        ("optimizer.momentun=0", "did you mean 'optimizer.momentum'"),
        ("model.dpeth=8", "did you mean 'model.depth'"),
        ("model=resnt", "did you mean 'resnet'"),
        ("model.depth=33", "6n\\+2, such as 32"),
        ("steps=2.5", "steps=2.5"),
        ("steps=0", "steps="),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.lr=0,1", "expected a number"),
        ("checkpoint_every=often", "2 epochs"),
        ("adversary.epsilon=8", "write 8/255"),
        ("shards=500", "fewer than 2 images"),
        ("steps", "key=value"),
    ],
)
def test_invalid_override_raises_a_specific_error(pair, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        load_with_overrides("resnet32", pair)


@pytest.mark.parametrize(
    ("foreign_key", "expected_suggestion"),
    [
        ("ema", r"'weight_average'\? Note that the value is a fraction of the run"),
        ("wd", "'optimizer.weight_decay'"),
        ("optimizer.learning_rate", "'optimizer.lr'"),
        ("clip-grad", "'clip_norm'"),
        ("drop_path", "'model.drop_path'"),
        ("model.pretrained", "'init.weights'"),
        ("augment.aa", "'augment.randaugment'"),
        ("train.warmup_epochs", "'schedule.warmup'"),
    ],
)
def test_foreign_key_error_suggests_the_equivalent_recipe_key(foreign_key, expected_suggestion):
    with pytest.raises(InputError, match=f"did you mean {expected_suggestion}"):
        resolve_recipe(load_recipe("sample", parse_section_overrides("train", f"{foreign_key}=1")), 1)
    with pytest.raises(InputError, match=f"did you mean {expected_suggestion}"):
        load_with_overrides("sample", f"{foreign_key.removeprefix('train.')}=1")


def test_foreign_keys_map_to_existing_keys_and_shadow_none():
    assert set(FOREIGN_KEY_NAMES) <= {*list_dotted_keys(Recipe), "model.dropout", "model.drop_path"}
    assert not any(map(find_equivalent_key, Recipe.model_fields))


@pytest.mark.parametrize(
    ("shape", "expected_names"),
    [((3, 32, 32), ("speedrun",)), ((1, 28, 28), ("speedrun",)), ((3, 33, 32), ("finetune",))],
)
def test_auto_recipe_is_resolved_by_image_size(shape, expected_names):
    assert resolve_recipe_candidates("auto", shape) == expected_names
    assert load_recipe("auto", {"seed": 3}, shape) == load_recipe(expected_names[0], {"seed": 3})


@pytest.mark.parametrize(("image_count", "epochs"), [(250, 6), (1000, 3), (4000, 1.5), (10**6, 1)])
def test_epochs_at_scales_epochs_with_dataset_size(image_count, epochs):
    recipe = "{extends: sample, epochs: 3, epochs_at: 1000, batch_size: 10}"
    assert load_recipe(recipe).compute_total_steps(image_count) == epochs * image_count / 10
    assert load_recipe(recipe, {"epochs": 2}).compute_total_steps(image_count) == 2 * image_count / 10


def test_overriding_steps_or_epochs_clears_the_other():
    assert load_with_overrides("speedrun", "steps=5").compute_total_steps(50_000) == 5
    assert load_with_overrides("resnet32", "epochs=2").compute_total_steps(1280) == 20
    assert load_with_overrides("speedrun").compute_total_steps(50_000) == 200
    with pytest.raises(InputError, match="either steps or epochs"):
        load_with_overrides("sample", "steps=5", "epochs=1")


def test_extending_a_builtin_recipe_equals_overriding_its_keys(tmp_path):
    assert load_recipe_file(tmp_path, "extends: resnet32\nmodel: {depth: 20}\nepochs: 3") == load_with_overrides(
        "resnet32", "model.depth=20", "epochs=3"
    )


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("a: " + "[" * 100_000, "nested deeper"),
        ("a: &a [*a]", "expands past"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "expands past"),
        ("#" * 300_000, "larger than"),
        (RECIPE_YAML + "steps: 3\n", "line 7: a key is duplicated"),
        ("steps: [", "not valid YAML"),
        ("", "not a recipe"),
        (b"title: caf\xe9", "not valid YAML"),
    ],
    ids=[
        "deep_nesting",
        "recursive_alias",
        "alias_bomb",
        "oversized",
        "duplicate_key",
        "syntax_error",
        "empty",
        "invalid_utf8",
    ],
)
def test_invalid_recipe_file_is_rejected(tmp_path, content, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        load_recipe_file(tmp_path, content)


@given(st.text("ab:-[]{},&*!|>?#'\" \n\t1", max_size=30))
def test_parse_yaml_returns_plain_values_or_raises_input_error(text):
    try:
        value = parse_yaml(text, "the text")
    except InputError as error:
        assert "the text" in str(error)
    else:
        assert value is None or isinstance(value, str | list | dict)


@pytest.mark.parametrize(
    ("image_count", "image_size", "overrides", "expected_batch_size"),
    [
        (50_000, 32, {}, 2000),
        (400, 32, {}, 20),
        (30, 32, {}, 8),
        (30, 32, {"shards": 3}, 24),
        (50_000, 256, {}, 31),
        (400, 256, {"batch_size": 500}, 500),
    ],
)
def test_shrink_batch_fits_batch_size_to_data_unless_overridden(
    image_count, image_size, overrides, expected_batch_size
):
    shape, splits = (3, image_size, image_size), {"train": image_count, "validation": 0, "test": 1}
    data = PrepareResult(dataset="", synthetic=True, classes=[], splits=splits, image_shape=shape, mean=[0], std=[1])
    assert (
        TrainingPlan.fit_to_dataset(load_recipe("speedrun", overrides), data).recipe.batch_size == expected_batch_size
    )


def test_overriding_the_model_replaces_the_builtin_title():
    assert load_recipe("sample", {"steps": 1}).title == "A quick ResNet-8"
    for recipe in (load_recipe("sample", {"model": {"depth": 20}}), load_recipe("{extends: sample, model: mlp}")):
        assert recipe.title == "The sample recipe, with a changed network"
    assert load_recipe("{extends: sample, title: Mine}", {"model": "mlp"}).title == "Mine"
