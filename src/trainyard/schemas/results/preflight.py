"""The result of the preflight step."""

from typing import Annotated, Any, Literal

from pydantic import PlainSerializer

from trainyard.storage.documents import BaseResult
from trainyard.storage.redaction import redact_settings


class PreflightResult(BaseResult):
    kind: Literal["preflight"] = "preflight"
    #: The validated settings of each step, by step name. A disabled step has no entry.
    steps: Annotated[dict[str, dict[str, Any]], PlainSerializer(redact_settings)]
    #: The custom networks that the pipeline parameters reference. Downstream steps may import these.
    networks: list[str]
    data_fingerprint: str
    model_fingerprint: str
    replay_fingerprint: str
    #: The resource requests of the task pods as Kubernetes quantities, under keys such as `attack_memory`.
    requests: dict[str, str]
    node_selector: dict[str, str]
    tolerations: list[dict[str, str]]
