"""dalsegno with its defaults, which include the journal and the ladder."""

from dataclasses import replace

from benchmarks import workload
from benchmarks.contenders.pipeline import Pipeline, Setup, given
from dalsegno import Agent, Ensemble, Task, tool
from dalsegno.models import OpenAIModel


class Defaults(Pipeline):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        reader = Agent(
            workload.ROLE,
            model=OpenAIModel(workload.MODEL, base_url=setup.url, api_key=setup.key),
            tools=[tool(setup.tool, idempotent=not setup.has_effect, **given(timeout=setup.tool_timeout))],
            **given(max_iterations=setup.max_turns),
        )
        tasks = [
            Task(workload.PROMPT.format(pages="{pages}", book=book), agent=reader)
            for book in workload.books("{run}", setup.tasks)
        ]
        self.ensemble = Ensemble(tasks, store=setup.store)

    async def run(self, run: str, turns: int) -> list[str]:
        output = await self.ensemble.arun({"run": run, "pages": turns - 1}, run_id=run)
        return [task.raw for task in output.completed_outputs]

    async def stream(self, run: str, tokens: int):
        async for event in self.ensemble.astream({"run": run, "pages": tokens}, run_id=run):
            if event.type == "text":
                yield event.text

    async def resume(self, book: str) -> str:
        return (await self.ensemble.aresume(book.rpartition(".")[0])).raw


class Idempotent(Defaults):
    """Its tool is declared idempotent whatever the section asks for, so no intent is written."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(replace(setup, has_effect=False))
