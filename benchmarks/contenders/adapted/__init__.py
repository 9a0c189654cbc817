"""Each peer's plain agent, in a workflow, with dalsegno's adapter and its defaults."""

from dataclasses import replace

from benchmarks.contenders.pipeline import Pipeline, Setup, given
from dalsegno import tool, workflow


class InWorkflow(Pipeline):
    """Comes before the peer's pipeline among the bases. The tool is declared as for dalsegno's own agent."""

    def __init__(self, setup: Setup) -> None:
        read = tool(setup.tool, idempotent=not setup.has_effect, **given(timeout=setup.tool_timeout))
        super().__init__(replace(setup, tool=read, tool_timeout=None))
        do_tasks = super().run

        async def reader(name: str, turns: int) -> list[str]:
            return await do_tasks(name, turns)

        self.workflow = workflow(reader, store=setup.store)

    async def run(self, run: str, turns: int) -> list[str]:
        return (await self.workflow.arun({"name": run, "turns": turns}, run_id=run)).parsed

    async def resume(self, book: str) -> str:
        return (await self.workflow.aresume(book.rpartition(".")[0])).parsed[0]
