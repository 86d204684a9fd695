"""Credentials are removed from free-form settings, and nothing else is."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainyard.schemas.formatting import format_settings
from trainyard.schemas.recipes import BUILTIN_RECIPES, load_recipe
from trainyard.schemas.settings.parsing import redact_credentials
from trainyard.storage.redaction import mask_secrets, redact_settings

SECRET = "SEKRET-4711"
SECRET_VALUES = [
    f"https://user:{SECRET}@host/a.pt",
    f"https://host/a.pt?signature={SECRET}",
    f"postgresql://user:{SECRET}@host/weights",
    f"--mirror https://{SECRET}@host/a.pt",
    f"hub_token={SECRET}",
    f"hub={{token: {SECRET}}}",
    f'{{"password":"{SECRET}"}}',
    f"AccountName=me;AccountKey={SECRET};Port=1",
    *({key: SECRET} for key in ("token", "hf_token", "apiKey", "API_KEY", "db-password", "client_secret", "key")),
    {"headers": {"Authorization": f"Bearer {SECRET}"}},
    {"credentials": {"user": [SECRET]}},
]
NESTED_SECRETS = st.recursive(
    st.sampled_from(SECRET_VALUES),
    lambda children: st.lists(children, min_size=1) | st.dictionaries(st.sampled_from("ab"), children, min_size=1),
    max_leaves=4,
)


@pytest.mark.parametrize("value", SECRET_VALUES)
def test_secret_is_removed_from_settings_and_from_text_that_quotes_them(value):
    assert SECRET not in str(redact_settings(value))
    assert SECRET not in format_settings({"model.option": value})
    assert SECRET not in mask_secrets(f"cannot use {value}", value)


@settings(derandomize=True, max_examples=50)
@given(NESTED_SECRETS)
def test_redaction_applies_at_any_depth_and_is_idempotent(value):
    redacted = redact_settings(value)
    assert SECRET not in str(redacted)
    assert redact_settings(redacted) == redacted


def test_only_the_secret_parts_are_removed():
    options = {"url": f"https://me:{SECRET}@host/a.pt?sig=1", "password": 123456, "width": 1024}
    assert redact_settings(options) == {"url": "https://host/a.pt", "password": "***", "width": 1024}
    assert redact_credentials(f"steps=9 'model.token=a {SECRET}' seed=1") == "steps=9 'model.token=***' seed=1"


@pytest.mark.parametrize(
    "value",
    [
        {"class_token": True, "pad_token": 0, "key_dim": 1024, "num_tokens": 4096, "tokenizer": "bpe", "monkey": "yes"},
        {"weights_key": "state_dict", "label_key": "label", "store_secret": "minio", "token": None},
        {"optimizer": {"groups": {"cls_token": {"match": ["*.cls_token"]}}}, "class_weights": {"key": 2000}},
        {"source": ["/data/key=train/", "s3://bucket/a@b", "hf://org/name"], "name": "secret.key:build"},
        ["class_token=false", "optimizer.groups.key.match=*.key.*"],
    ],
)
def test_ordinary_settings_are_unchanged(value):
    assert redact_settings(value) == value


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_builtin_recipe_is_unchanged(name):
    values = load_recipe(name, {}).model_dump(mode="json")
    assert redact_settings(values) == values
