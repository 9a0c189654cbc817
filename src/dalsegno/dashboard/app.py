"""The dashboard's routes and middleware."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from dalsegno.dashboard.auth import AccessTokens, AuthMiddleware
from dalsegno.dashboard.bulk_pages import BulkPages
from dalsegno.dashboard.pages import Pages
from dalsegno.dashboard.part_pages import PartPages
from dalsegno.dashboard.run_pages import RunPages
from dalsegno.failures import EnsembleError
from dalsegno.runs import Runs
from dalsegno.workers import Worker


def create_app(
    runs: Runs, *, token: str, metrics_token: str | None = None, worker: Worker | None = None
) -> Starlette:
    """The dashboard as an ASGI application, for a server on a loopback address.

    Args:
        metrics_token: For a scraper. It reads /metrics and nothing else.
        worker: It is woken after each action. Running it is up to the caller.
    """
    pages, bulk = Pages(runs, worker), BulkPages(runs, worker)
    run_pages, parts = RunPages(runs, worker), PartPages(runs, worker)
    return Starlette(
        routes=[
            Route("/", pages.overview),
            Route("/metrics", pages.metrics),
            Route("/runs", pages.runs),
            Route("/runs/{action}", bulk.confirm),
            Route("/runs/{action}", bulk.act, methods=["POST"]),
            Route("/reviews", run_pages.reviews),
            Route("/run", run_pages.run),  # the id is in the query, since it may be any text, as ".." is
            Route("/run", run_pages.act, methods=["POST"]),
            Route("/run/event", parts.event),
            Route("/run/task", parts.task),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ],
        middleware=[Middleware(AuthMiddleware, AccessTokens(token, metrics_token))],
        exception_handlers={EnsembleError: pages.problem, HTTPException: pages.problem},
    )
