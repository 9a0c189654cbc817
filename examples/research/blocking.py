"""The workflow of pipeline.py as a plain `def`. It runs in a thread, and each step blocks."""

from concurrent.futures import ThreadPoolExecutor

from pipeline import ROUNDS, Plan, Press, Verdict, critic, planner, publish, researcher, writer

from dalsegno import Budget, SyncFlow, workflow


@workflow(deps=Press, budget=Budget(max_model_calls=60))
def research(flow: SyncFlow, topic: str) -> str:
    plan = flow.ask(planner, f"Split this topic into questions: {topic}", output_type=Plan)
    with ThreadPoolExecutor() as threads:
        notes = list(threads.map(lambda question: flow.ask(researcher, question), plan.questions))
    advice = ""
    for _ in range(ROUNDS):
        draft = flow.ask(writer, "\n".join([f"Write a report from these notes. {advice}", *notes]))
        verdict = flow.ask(critic, f"Is this report clear?\n{draft}", output_type=Verdict)
        if verdict.ok:
            break
        advice = verdict.advice
    return publish(flow.review(f"Publish this report on {topic}?", draft))
