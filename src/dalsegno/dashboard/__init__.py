"""The operator's web dashboard, and metrics for Prometheus. It changes runs only through `Runs`."""

from dalsegno.extras import require

for _module in ("jinja2", "prometheus_client", "python_multipart", "starlette", "uvicorn"):
    require(_module, extra="ui")

from dalsegno.dashboard.app import create_app  # noqa: E402
from dalsegno.dashboard.server import Dashboard  # noqa: E402

__all__ = ["Dashboard", "create_app"]
