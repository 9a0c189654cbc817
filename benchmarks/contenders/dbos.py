"""pydantic-ai on DBOS, the one of its durable engines that needs no server."""

from dbos import DBOS, SetWorkflowID
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.contenders.pipeline import Setup
from benchmarks.contenders.pydantic_ai import Defaults


class Durable(Defaults):
    def __init__(self, setup: Setup) -> None:
        database = f"sqlite:///{setup.store}"
        DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False})
        super().__init__(setup)
        self.is_launched = False

        @DBOS.workflow()
        async def task(prompt: str, book: str) -> str:
            return await Defaults.ask(self, prompt, book)

        self.task = task

    def options(self) -> dict[str, object]:
        return {"tools": [DBOS.step(name="read")(self.setup.tool)], "capabilities": [DBOSDurability()]}

    async def __aexit__(self, *_: object) -> None:
        DBOS.destroy(destroy_registry=True)

    async def ask(self, prompt: str, book: str) -> str:
        self._launch()
        with SetWorkflowID(book):
            return await self.task(prompt, book)

    async def resume(self, book: str) -> str:
        self._launch()  # which recovers every unfinished workflow
        return await (await DBOS.retrieve_workflow_async(book)).get_result()

    def _launch(self) -> None:
        if not self.is_launched:
            DBOS.launch()
            self.is_launched = True
