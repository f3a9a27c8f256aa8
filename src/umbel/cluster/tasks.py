"""Helpers for a node's asyncio tasks: racing them, cancelling them, and waiting for a change."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")

TICK_SECONDS = 0.5
"""How often a task checks a condition that can become true by the mere passing of time."""


async def race(*jobs: Awaitable[Any]) -> Any:
    """Run the jobs until one returns or raises, cancel the rest, and give that one's result."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(*tasks)
    return next(task for task in tasks if task in done).result()


async def stop(*tasks: "asyncio.Future[Any] | None") -> None:
    """Cancel the tasks, and wait until they have cleaned up."""
    present = [task for task in tasks if task]
    for task in present:
        task.cancel()
    await asyncio.gather(*present, return_exceptions=True)


async def wait_forever() -> None:
    """Keep a job that has done its work from ending the `race` that it is in."""
    await asyncio.Event().wait()


def run_blocking(job: Coroutine[Any, Any, _T]) -> _T:
    """Like `asyncio.run`, but also works in a notebook, where an event loop is running already."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, job).result()
    return asyncio.run(job)


class ChangeSignal:
    """A condition variable for a node's tasks, notified whenever the node learns something."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Wake every waiting task."""
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, max_seconds: float | None = TICK_SECONDS) -> None:
        """Wait for the next `notify`, but no longer than `max_seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(max_seconds):
                await self._event.wait()

    async def until(self, read: Callable[[], _T | None]) -> _T:
        """Wait until `read` returns a true value, and return that value."""
        while not (found := read()):
            await self.wait(None)
        return found

    async def until_replaced(self, read: Callable[[], object], old: object) -> None:
        """Wait until `read` returns another object than `old`."""
        await self.until(lambda: read() is not old)

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Wait up to `seconds` for a condition, and return whether it became true."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (rest := deadline - time.monotonic()) <= 0:
                return False
            await self.wait(min(rest, TICK_SECONDS))
        return True
