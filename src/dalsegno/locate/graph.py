"""The location assistant's nodes, wired into a LangGraph `StateGraph`."""

from collections.abc import Awaitable, Callable, Coroutine
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, NoReturn

from langchain_core.runnables import RunnableLambda
from langgraph.channels import EphemeralValue
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from dalsegno.failures import Failure, Kind
from dalsegno.locate.messages import format_message
from dalsegno.locate.nodes import Lookup, Nodes
from dalsegno.locate.state import SIDE_ERROR, EventLogEntry, LocationState, RecoveryAction, error_record
from dalsegno.recovery import Recovery
from dalsegno.runtime.clock import Duration
from dalsegno.runtime.threads import run_sync
from dalsegno.validation import Validator

EventSink = Callable[[EventLogEntry], Any]
_Step = Callable[[Any], Coroutine[Any, Any, LocationState]]

# The request reaches the first node whole, and is not merged into the state. On a checkpointed thread a merge
# would hand the last question's `input`, `max_retries` and `language` to one that leaves them out.
_Request: Any = Annotated[dict, EphemeralValue]

# A person is waiting, so the waits are short: ten retries sleep 16 seconds at most.
_RECOVERY = Recovery(backoff=0.25, max_backoff=2, max_wait=30)

# A node's next node, or its next nodes by `recovery_action`.
_EDGES: dict[str, str | dict[RecoveryAction | None, str]] = {
    "prepare_request": {None: "parse_location_query", "review": "mark_for_review"},
    "parse_location_query": "call_precise_lookup",
    "call_precise_lookup": "diagnose_failure",
    "diagnose_failure": {
        "return_primary": "select_recovered_result",
        "retry": "retry_precise_lookup",
        "fallback": "call_general_area_lookup",
        "review": "mark_for_review",
    },
    "retry_precise_lookup": "call_precise_lookup",
    "call_general_area_lookup": "select_recovered_result",
    "select_recovered_result": {
        "return_primary": "finalize_response",
        "degrade": "finalize_response",
        "review": "mark_for_review",
        "fail": "mark_for_review",
    },
    "mark_for_review": "finalize_response",
    "finalize_response": END,
}


def build_graph(
    *,
    precise_lookup: Lookup | None = None,
    area_lookup: Lookup | None = None,
    parser: Lookup | None = None,
    event_sink: EventSink | None = None,
    timeout: Duration = 10,
    recovery: Recovery = _RECOVERY,
    checkpointer: Checkpointer = None,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """Build the assistant. Ask it with `invoke({"input": question})` or `ainvoke`.

    The four functions may be sync or async. From a lookup, `None`, an empty value or a confidence under 0.5
    is `not_found`, and any other shape is `malformed_output`. Only the fields below are kept, redacted. A
    failing sink or parser is noted in `event_log` and `diagnostics["side_errors"]`, never in `last_error`.

    Args:
        precise_lookup: From an address to `address`, `confidence` (0 to 1), and perhaps `city`, `latitude`
            and `longitude`. The default fails as `service_unavailable`.
        area_lookup: From a city, such as "Paris, Texas, United States", to `city` and `summary`.
            The default is `describe_city`.
        parser: From a question to `address`, `city` and perhaps `region`. If it fails, `parse_query` is used.
        event_sink: Gets each entry of `event_log`: `node`, `event`, `detail`. Its failures never change the
            answer.
        timeout: For each call of one of these.
        recovery: The backoff and the classifiers. The number of retries is the request's `max_retries`.
        checkpointer: Lets a lookup call `interrupt`. Each question on a thread starts clean. It stores the
            request first, so it raises for a value that it can't serialise.
    """
    with Validator("build_graph") as problems:
        problems.function("precise_lookup", precise_lookup, optional=True)
        problems.function("area_lookup", area_lookup, optional=True)
        problems.function("parser", parser, optional=True)
        problems.function("event_sink", event_sink, optional=True)
        problems.duration("timeout", timeout)
        problems.instance("recovery", recovery, Recovery, optional=False)
    nodes = Nodes(
        _no_lookup if precise_lookup is None else precise_lookup, area_lookup, parser, recovery, timeout
    )

    builder: StateGraph[Any, Any, Any, Any] = StateGraph(LocationState, input_schema=_Request)
    builder.add_edge(START, "prepare_request")
    for name, then in _EDGES.items():
        is_first = name == "prepare_request"
        step: _Step = getattr(nodes, name)
        if event_sink is not None:
            step = partial(_report, step, partial(_deliver, nodes, event_sink), is_first)
        builder.add_node(
            name, _sync_and_async(name, step), input_schema=_Request if is_first else LocationState
        )
        if isinstance(then, str):
            builder.add_edge(name, then)
        else:
            builder.add_conditional_edges(name, _router(then), sorted(set(then.values())))
    return builder.compile(checkpointer, name="location_assistant")


def _router(by_action: dict[RecoveryAction | None, str]) -> Callable[[LocationState], str]:
    def next_node(state: LocationState) -> str:  # LangGraph picks what to pass by this annotation
        return by_action[state["recovery_action"]]

    return next_node


def _no_lookup(address: str) -> NoReturn:
    raise Failure(Kind.UNAVAILABLE, format_message("no_lookup", "en"))


def _sync_and_async(name: str, step: _Step) -> RunnableLambda[Any, LocationState]:
    """One async node that serves both `invoke` and `ainvoke`."""

    async def arun(state: Any) -> LocationState:
        return await step(state)

    def run(state: Any) -> LocationState:
        return run_sync(step(state))

    return RunnableLambda(run, afunc=arun, name=name)


async def _report(
    step: _Step, deliver: Callable[[EventLogEntry], Awaitable[Failure | None]], is_first: bool, state: Any
) -> LocationState:
    """Run a node, and send the entries that it logged to the sink."""
    update = await step(state)
    known = 0 if is_first else len(state["event_log"])
    log = update.get("event_log", [])
    for entry in log[known:]:
        # A sink that hangs costs one timeout per question, not one per entry.
        if any(each["detail"].get("timed_out") for each in log):
            break
        if failure := await deliver(entry):
            detail = {**error_record("event_sink", failure), "timed_out": failure.kind is Kind.TIMEOUT}
            log.append({"node": entry["node"], "event": SIDE_ERROR, "detail": detail})
    return update


async def _deliver(nodes: Nodes, sink: EventSink, entry: EventLogEntry) -> Failure | None:
    return await nodes.attempt(sink, deepcopy(entry), lambda _: None, nodes.timeout)
