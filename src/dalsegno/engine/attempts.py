"""A ladder that records every failed attempt in the journal."""

from typing import TypeVar

from dalsegno.engine.task_scope import TaskScope
from dalsegno.failures import Failure
from dalsegno.journal.events import AttemptFailed, Check, Server
from dalsegno.outputs import Usage
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Ladder, Move, Rung
from dalsegno.runtime.clock import current_clock

T = TypeVar("T")


class MeasuredRung(Rung[T]):
    """A rung that keeps the duration and the usage of its latest attempt."""

    usage = Usage()
    refused = used_key = False
    done_inside: tuple[str, ...] = ()
    begun_inside: tuple[str, ...] = ()
    server: Server | None = None
    _began = 0.0

    def begin(self) -> None:
        self._began = current_clock().monotonic()

    @property
    def seconds(self) -> float:
        return round(current_clock().monotonic() - self._began, 4)


class JournaledLadder(Ladder[T]):
    def __init__(
        self,
        scope: TaskScope,
        recovery: Recovery,
        conversation_id: str,
        call: str | None = None,
        check: Check | None = None,
    ) -> None:
        super().__init__(recovery)
        self._scope, self._conversation_id, self._call, self._check = scope, conversation_id, call, check

    def time_left(self) -> float:
        return self._scope.time_left()

    async def report(self, rung: Rung[T], failure: Failure, move: Move, wait: float) -> None:
        made = rung if isinstance(rung, MeasuredRung) and move is not Move.SKIP else None
        await self.record(
            rung,
            AttemptFailed(
                task=self._scope.name,
                scope=self._conversation_id,
                call=self._call,
                check=self._check,
                failure=failure,
                move=move,
                refused=bool(made and made.refused),
                used_key=bool(made and made.used_key),
                done_inside=made.done_inside if made else (),
                begun_inside=made.begun_inside if made else (),
                wait=round(wait, 3),
                usage=made.usage if made else Usage(),
                seconds=made.seconds if made else 0,
                server=made.server if made else None,
            ),
        )

    async def record(self, rung: Rung[T], failed: AttemptFailed) -> None:
        await self._scope.record(failed)
