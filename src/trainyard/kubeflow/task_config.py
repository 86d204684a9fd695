"""The configuration of one pipeline task."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationError

from trainyard.errors import InputError
from trainyard.schemas.settings.base import format_validation_error
from trainyard.schemas.settings.parsing import parse_pairs, split_pairs
from trainyard.schemas.settings.pipeline import select_section_pairs
from trainyard.steps.base import Step
from trainyard.storage.documents import FrozenModel

#: The key in an output artifact's metadata under which downstream tasks inherit the configuration.
METADATA_KEY = "trainyard"


class TaskConfig(FrozenModel):
    """Everything that configures a task.

    Preflight serializes one instance into each task's `task_config` input, so every field is part of KFP's cache key.
    """

    #: The step's keyword arguments.
    settings: dict[str, Any] = Field(default_factory=dict)
    #: Whether the pipeline parameters disable the step.
    is_skipped: bool = False
    #: If set, the task's `overrides` input holds the overrides of the whole pipeline, and only this section applies.
    override_section: str = ""
    #: Values of `StoreSettings`.
    store: dict[str, str] = Field(default_factory=dict)
    #: The custom networks that the pipeline parameters reference.
    networks: list[str] = Field(default_factory=list)
    #: The fingerprint of the code that preflight ran. Every other task must run the same code.
    installation_fingerprint: str = ""
    #: The fingerprint of everything that affects the task's result.
    fingerprint: str = ""
    #: The URI under which the task lists its output files, so that a later preflight can check that they still exist.
    manifest_directory: str = ""

    @classmethod
    def parse_input(cls, task_config: str, inherited_config: str) -> Self:
        """Parse the JSON input `task_config`. Fields that it omits come from the JSON `inherited_config`."""
        try:
            explicit_fields = cls.model_validate_json(task_config or "{}").model_dump(exclude_unset=True)
            return cls.model_validate(json.loads(inherited_config or "{}") | explicit_fields)
        except ValidationError as error:
            raise InputError(f"task_config is invalid: {format_validation_error(error)}") from None

    def merge_inputs(
        self, step_class: type[Step[Any]], input_settings: Mapping[str, Any], *, overrides: str, store: str
    ) -> Self:
        """Return this configuration combined with the component's other inputs.

        In increasing precedence, the step's settings come from `input_settings`, `self.settings` and `overrides`.
        """
        section = self.override_section
        pairs = select_section_pairs(section, overrides) if section else split_pairs(overrides)
        merged_fields = {
            "settings": step_class.apply_overrides({**input_settings, **self.settings}, pairs),
            "store": self.store | parse_pairs(split_pairs(store)),
        }
        return self.model_copy(update=merged_fields)

    def serialize_for_downstream_tasks(self) -> str:
        """Return the JSON of the fields that are not specific to this task's step."""
        return self.model_dump_json(exclude={"settings", "override_section"}, exclude_defaults=True)
