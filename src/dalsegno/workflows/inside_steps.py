"""What code may call from inside a step. Only the step as a whole is journaled."""

from collections.abc import Callable
from typing import Any, NoReturn

from dalsegno.errors import ValidationError
from dalsegno.spec.interception import running_tool
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.branches import Branch


class InsideStep:
    """The `Interceptor` while a step runs.

    Attributes:
        is_retry: The step has failed before, and no later step is known to have followed.
        is_admitted: Its side effects need not wait for the history.
        misuse: The first call that was refused. The step's own error would hide its cure.
    """

    def __init__(
        self, name: str, branch: Branch, substitute: Callable[[Any], Any] = lambda each: each
    ) -> None:
        self.name, self.branch, self.substitute = name, branch, substitute
        self.is_retry = self.is_admitted = False
        self.misuse: ValidationError | None = None

    def call_tool(self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer: AnyTool | None = running_tool.get()
        if tool.review:
            self.refuse(
                f"{tool.name} has a review, which can't be asked for inside the step {self.name!r}. Call it "
                "from the workflow's function, and not from another step."
            )
        if outer and outer.idempotent and not tool.idempotent:
            self.refuse(
                f"{tool.name} has a side effect, and a retry of the idempotent {outer.name} would repeat it. "
                f"Call it from the workflow's function, or take idempotent=True off {outer.name}."
            )
        return self.substitute(tool).function(*args, **kwargs)

    def check_nested_run(self, name: str) -> None:
        """A step may do as it likes, since it is recorded as a whole."""

    def refuse(self, problem: str) -> NoReturn:
        self.misuse = self.misuse or ValidationError(problem)
        raise ValidationError(problem)
