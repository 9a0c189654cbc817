"""dalsegno's steps, with the defaults: each is a side effect."""

from contextlib import asynccontextmanager

from dalsegno import Context, Ensemble, Task, tool, workflow


@asynccontextmanager
async def tools(store, effect, steps):
    step = tool(effect)

    @workflow(store=store)
    async def pay_all() -> None:
        for number in range(steps):
            await step(number)

    yield lambda run: pay_all.arun(run_id=run)


@asynccontextmanager
async def handlers(store, effect, steps):
    def task(number: int) -> Task:
        async def pay(ctx: Context) -> str:
            return await effect(number)

        return Task("Pay", name=f"pay_{number}", handler=pay)

    ensemble = Ensemble([task(number) for number in range(steps)], store=store)
    yield lambda run: ensemble.arun(run_id=run)
