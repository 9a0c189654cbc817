"""What to change, read off the trials. Each rule speaks only where a trial went badly for its reason."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from dalsegno.engine.unknown_outcomes import CURES
from dalsegno.ensemble import Ensemble
from dalsegno.errors import BudgetExceededError, OutcomeUnknownError
from dalsegno.failures import Kind
from dalsegno.models import Model
from dalsegno.spec.agent import Agent
from dalsegno.spec.tools import AnyTool
from dalsegno.testing.drills.faults import FAULTS
from dalsegno.testing.drills.report import Trial, Verdict, listed

_BLIPS = ("rate_limit", "connection")
_UNKNOWN = (OutcomeUnknownError.__name__, "crash")


def advise(ensemble: Ensemble, trials: Sequence[Trial]) -> list[str]:
    """Gravest first. Models and tools that need the same change share one piece of advice."""
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for rule in _RULES:
        for trial in trials:
            for advice in rule(ensemble, trial):
                names[advice][f"{'agent' if trial.kind == 'model' else trial.kind} {trial.name}"] = None
    return [f"{listed(list(each))}: {advice}" for advice, each in names.items()]


def _unknown_outcomes(ensemble: Ensemble, trial: Trial) -> Iterator[str]:
    if (
        trial.verdict is not Verdict.NEEDS_A_PERSON
        or trial.kind == "model"
        or trial.stopped_by not in _UNKNOWN
    ):
        return
    tool = _tool(ensemble, trial)
    if tool.verify:
        yield "its verify function can't tell identical calls apart. Let it take the Context, for the key."
    elif tool.idempotent_for is not None:
        yield "a hang or a wait outlasts idempotent_for. Shorten its timeout, or give it a verify= function."
    else:
        yield f"a call that gets no clear answer waits for a person to settle it. {CURES}"


def _limits(ensemble: Ensemble, trial: Trial) -> Iterator[str]:
    if trial.stopped_by == BudgetExceededError.__name__:
        yield "failed attempts use up the budget, and a resume does not renew it. Leave room for retries."
    elif trial.stopped_by == "deadline":
        yield "a hang or a wait outlasts the run's deadline. Shorten the timeout, or extend the deadline."


def _lasting_faults(ensemble: Ensemble, trial: Trial) -> Iterator[str]:
    if not FAULTS[trial.fault].lasts or trial.verdict is Verdict.RECOVERED:
        return
    if trial.kind == "model":
        yield from _without_a_model(_agent(ensemble, trial), trial)
    elif _has(trial, "give_up") and not _has(trial, "task_fallback"):
        if trial.verdict is Verdict.STOPS_RESUMABLY:
            yield "while it is down, the run stops. To go on, give it a fallback or make its task optional."
        elif _has(trial, "failed") and _tool(ensemble, trial).idempotent:
            yield "while it is down, the model goes on without it. If anything can stand in, add a fallback."


def _without_a_model(agent: Agent, trial: Trial) -> Iterator[str]:
    if _has(trial, "fall_back"):
        if len({_provider(model) for model in agent.models}) == 1:
            yield "the fallback shares its provider and key, so both may fail together. Add one elsewhere."
    elif _has(trial, "give_up"):
        outcome = "stops the run" if trial.stopped_by else "loses the task's own answer"
        if len(agent.models) == 1:
            yield f"no fallback model, so a provider that is down {outcome}. Add fallback_models=[...]."
        else:
            yield "the fallback models are never tried. Use a Recovery with fall_back=True."


def _blips(ensemble: Ensemble, trial: Trial) -> Iterator[str]:
    if trial.fault not in _BLIPS or trial.verdict is Verdict.RECOVERED or _has(trial, "retry"):
        return
    if not (_has(trial, "give_up") or _has(trial, "fall_back")):
        return
    if not any(step.endswith(f":{Kind.OUTCOME_UNKNOWN}") for step in trial.recovery_path):
        yield "a passing fault is not retried. Give its Recovery more attempts, or its task more time."


def _has(trial: Trial, move: str) -> bool:
    return any(step.startswith(f"{move}:") for step in trial.recovery_path)


def _agent(ensemble: Ensemble, trial: Trial) -> Agent:
    own = ensemble.plan.tasks[trial.task].resolved_agent
    return next(p.agent for p in (own, *ensemble.plan.resolved_agents) if p and p.agent.role == trial.name)


def _tool(ensemble: Ensemble, trial: Trial) -> AnyTool:
    step = ensemble.plan.tasks[trial.task]
    if step.handler:
        return step.handler
    resolved_agents = (step.resolved_agent, *ensemble.plan.resolved_agents)
    return next(p.tools[trial.name] for p in resolved_agents if p and trial.name in p.tools)


def _provider(model: Model) -> object:
    match model.endpoint:
        case (url, _, key):
            return url, key
    return id(model)


_RULES: tuple[Callable[[Ensemble, Trial], Iterator[str]], ...] = (
    _unknown_outcomes,
    _limits,
    _lasting_faults,
    _blips,
)
