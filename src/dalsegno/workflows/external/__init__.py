"""Make the model and tool calls of another framework's agent steps of a workflow.

An adapter asks `current_host` for a `Session` for each run of its agent. It describes each model call with
an `ExternalModel`, and each tool with an `ExternalTool`. The engine does the rest.
"""

from dalsegno.engine.invocations import NoEffect
from dalsegno.workflows.external.data import (
    Fingerprint,
    as_data,
    fingerprint,
    is_broken,
    is_same_data,
    key_data,
    key_json,
    storable,
)
from dalsegno.workflows.external.host import Host, PendingStep, current_host, find_host, note_cut_off, on_loop
from dalsegno.workflows.external.model_step import ExternalModel, ModelCall
from dalsegno.workflows.external.session import Session
from dalsegno.workflows.external.streams import DeliveredText, diverged
from dalsegno.workflows.external.tool_step import ToolOutcome
from dalsegno.workflows.external.tools import ExternalTool, declared_tool, tool_names

__all__ = [
    "DeliveredText",
    "ExternalModel",
    "ExternalTool",
    "Fingerprint",
    "Host",
    "ModelCall",
    "NoEffect",
    "PendingStep",
    "Session",
    "ToolOutcome",
    "as_data",
    "current_host",
    "declared_tool",
    "diverged",
    "find_host",
    "fingerprint",
    "is_broken",
    "is_same_data",
    "key_data",
    "key_json",
    "note_cut_off",
    "on_loop",
    "storable",
    "tool_names",
]
