"""The names that `dalsegno` itself offers."""

from dalsegno.chat import Chat, ChatMessage
from dalsegno.ensemble import Ensemble
from dalsegno.errors import (
    AgentExecutionError,
    BudgetExceededError,
    ConstraintViolationError,
    GuardrailExecutionError,
    GuardrailViolationError,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    OutputParsingError,
    ParallelExecutionError,
    PromptTemplateError,
    ReviewClosedError,
    ReviewTimeoutError,
    RunBusyError,
    RunMismatchError,
    RunNotFoundError,
    StoreError,
    TaskExecutionError,
    ToolExecutionError,
    ValidationError,
    WorkflowError,
    WorkflowUsageError,
)
from dalsegno.failures import Category, EnsembleError, Failure, Kind, classify, classify_response, redact
from dalsegno.files import File
from dalsegno.outputs import (
    Effect,
    EnsembleOutput,
    Event,
    ExitReason,
    ReviewRequest,
    RollbackOutput,
    RunSummary,
    Status,
    TaskOutput,
    Usage,
)
from dalsegno.recovery import Outcome, Recovery
from dalsegno.runs import Runs
from dalsegno.spec.agent import Agent
from dalsegno.spec.budget import Budget
from dalsegno.spec.context import Context
from dalsegno.spec.review import Decision, Review
from dalsegno.spec.task import Constraints, Task
from dalsegno.spec.tools import Tool, ask_human, tool
from dalsegno.spec.verification import Done, NotDone
from dalsegno.streams import StreamEvent
from dalsegno.workflows.flow import Flow, SyncFlow
from dalsegno.workflows.workflow import Workflow, workflow

__all__ = [
    "Agent",
    "AgentExecutionError",
    "Budget",
    "BudgetExceededError",
    "Category",
    "Chat",
    "ChatMessage",
    "ConstraintViolationError",
    "Constraints",
    "Context",
    "Decision",
    "Done",
    "Effect",
    "Ensemble",
    "EnsembleError",
    "EnsembleOutput",
    "Event",
    "ExitReason",
    "Failure",
    "File",
    "Flow",
    "GuardrailExecutionError",
    "GuardrailViolationError",
    "Kind",
    "MaxIterationsExceededError",
    "NotDone",
    "Outcome",
    "OutcomeUnknownError",
    "OutputParsingError",
    "ParallelExecutionError",
    "PromptTemplateError",
    "Recovery",
    "Review",
    "ReviewClosedError",
    "ReviewRequest",
    "ReviewTimeoutError",
    "RollbackOutput",
    "RunBusyError",
    "RunMismatchError",
    "RunNotFoundError",
    "RunSummary",
    "Runs",
    "Status",
    "StoreError",
    "StreamEvent",
    "SyncFlow",
    "Task",
    "TaskExecutionError",
    "TaskOutput",
    "Tool",
    "ToolExecutionError",
    "Usage",
    "ValidationError",
    "Workflow",
    "WorkflowError",
    "WorkflowUsageError",
    "ask_human",
    "classify",
    "classify_response",
    "redact",
    "tool",
    "workflow",
]
