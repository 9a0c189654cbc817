"""Turn the trials into advice. A rule speaks only if the cause that it names made a trial go badly."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from dalsegno.engine.unknown_outcomes import cures_for
from dalsegno.errors import BudgetExceededError, RunMismatchError, WorkflowError
from dalsegno.failures import Kind
from dalsegno.models import Model
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.tools import AnyTool
from dalsegno.testing.drills.faults import FAULTS
from dalsegno.testing.drills.recording import Recording
from dalsegno.testing.drills.report import Trial, Verdict, abbreviated
from dalsegno.testing.drills.trial_runner import TrialResult

REPLAY_CURE = (
    "Read the time with flow.now(). Make each id or random value in a step of its own, a tool with "
    "idempotent=True, or let the tool that needs an id use ctx.idempotency_key."
)

_TRANSIENT_FAULTS = ("rate_limit", "connection")


def advise(recording: Recording, results: Sequence[TrialResult]) -> list[str]:
    """The most serious advice comes first. Models and tools that need the same change share one piece."""
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for rule in _RULES:
        for result in (each for each in results if each.trial.kind != "workflow"):
            trial = result.trial
            for advice in rule(recording, result):
                names[advice][f"{'agent' if trial.kind == 'model' else trial.kind} {trial.name}"] = None
    shared = (f"{abbreviated(list(each))}: {advice}" for advice, each in names.items())
    return [*_does_not_replay(recording, results), *shared]


def tools_of(planned: PlannedTask) -> list[AnyTool]:
    """The task's handler, or the tools of its agent and of all its delegates."""
    if planned.handler:
        return [planned.handler]
    return [tool for agent in _agents_of(planned) for tool in agent.tools.values()]


def _does_not_replay(recording: Recording, results: Sequence[TrialResult]) -> Iterator[str]:
    errors = [each.error for each in results if isinstance(each.error, RunMismatchError)]
    if errors:
        calls = [line for line in str(errors[-1]).splitlines() if line.startswith("  ")]
        problem = "it does not replay. A resume does not reach a side effect as it was recorded, and stops."
        cure = f"{REPLAY_CURE} If the code has changed since the run, drill a newer run."
        yield "\n".join([f"workflow {recording.run.start.pipeline}: {problem}", *calls, cure])


def _unknown_outcomes(recording: Recording, result: TrialResult) -> Iterator[str]:
    trial = result.trial
    is_drift = isinstance(result.error, RunMismatchError)
    if trial.kind == "model" or trial.name not in result.unsettled_tools or is_drift:
        return
    tool = _tool(recording, trial)
    if tool.verify:
        yield "its verify function can't tell identical calls apart. Let it take the Context, for the key."
    elif tool.idempotent_for is not None:
        yield "a hang or a wait outlasts idempotent_for. Shorten its timeout, or give it a verify= function."
    else:
        yield f"a call that gets no clear answer waits for a person to settle it. {cures_for(tool)}"


def _function_raises(recording: Recording, result: TrialResult) -> Iterator[str]:
    if isinstance(error := result.error, WorkflowError):
        yield f"when it fails, the workflow's function fails too, and again at each resume: {error.problem}"


def _limits(recording: Recording, result: TrialResult) -> Iterator[str]:
    if result.trial.stopped_by == BudgetExceededError.__name__:
        yield "failed attempts use up the budget, and a resume does not renew it. Leave room for retries."
    elif result.trial.stopped_by == "deadline":
        yield "a hang or a wait outlasts the run's deadline. Shorten the timeout, or extend the deadline."


def _lasting_faults(recording: Recording, result: TrialResult) -> Iterator[str]:
    trial = result.trial
    if not FAULTS[trial.fault].lasts or trial.verdict is Verdict.RECOVERED:
        return
    planned = recording.tasks[trial.task]
    if planned.external_role:
        yield from _provider_down(recording.external_models[trial.name], trial, "one in its framework")
    elif trial.kind == "model":
        agent = next(each.agent for each in _agents_of(planned) if each.agent.role == trial.name)
        yield from _provider_down(agent.models, trial, "fallback_models=[...]")
    elif _has(trial, "give_up") and not _has(trial, "task_fallback"):
        if trial.verdict is Verdict.STOPS_RESUMABLY:
            other = "catch its error" if planned.arguments else "make its task optional"
            yield f"while it is down, the run stops. To go on, give it a fallback or {other}."
        elif _has(trial, "failed") and _tool(recording, trial).idempotent:
            yield "while it is down, the model goes on without it. If there is a substitute, add a fallback."


def _provider_down(models: Sequence[Model], trial: Trial, fallback: str) -> Iterator[str]:
    if _has(trial, "fall_back"):
        if len({_provider(model) for model in models}) == 1:
            yield "the fallback shares its provider and key, so both may fail together. Add one elsewhere."
    elif _has(trial, "give_up"):
        outcome = "stops the run" if trial.stopped_by else "loses the task's own answer"
        if len(models) == 1:
            yield f"no fallback model, so a provider that is down {outcome}. Add {fallback}."
        else:
            yield "the fallback models are never tried. Use a Recovery with fall_back=True."


def _transient_faults(recording: Recording, result: TrialResult) -> Iterator[str]:
    trial = result.trial
    if trial.fault not in _TRANSIENT_FAULTS or trial.verdict is Verdict.RECOVERED or _has(trial, "retry"):
        return
    if not (_has(trial, "give_up") or _has(trial, "fall_back")):
        return
    if not any(step.endswith(f":{Kind.OUTCOME_UNKNOWN}") for step in trial.recovery_path):
        yield "a transient fault is not retried. Give its Recovery more attempts, or its task more time."


def _has(trial: Trial, move: str) -> bool:
    return any(step.startswith(f"{move}:") for step in trial.recovery_path)


def _agents_of(planned: PlannedTask) -> list[ResolvedAgent]:
    agents = [planned.resolved_agent] if planned.resolved_agent else []
    for agent in agents:  # the list grows as delegates are found
        agents += [each for each in agent.delegates.values() if each not in agents]
    return agents


def _tool(recording: Recording, trial: Trial) -> AnyTool:
    return next(tool for tool in tools_of(recording.tasks[trial.task]) if tool.name == trial.name)


def _provider(model: Model) -> object:
    match model.endpoint:
        case (url, _, key):
            return url, key
    return id(model)


_RULES: tuple[Callable[[Recording, TrialResult], Iterator[str]], ...] = (
    _unknown_outcomes,
    _function_raises,
    _limits,
    _lasting_faults,
    _transient_faults,
)
