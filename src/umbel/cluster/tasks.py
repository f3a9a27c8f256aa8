"""How a node's tasks are run, and wait for each other."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")

TICK_SECONDS = 0.5


async def race(*jobs: Awaitable[Any]) -> Any:
    """Run jobs until one returns or raises. The others are cancelled, and have ended by then."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(*tasks)
    return next(task for task in tasks if task in done).result()


async def stop(*tasks: "asyncio.Future[Any] | None") -> None:
    """Cancel tasks, and let them clear up."""
    present = [task for task in tasks if task]
    for task in present:
        task.cancel()
    await asyncio.gather(*present, return_exceptions=True)


def run_blocking(job: Coroutine[Any, Any, _T]) -> _T:
    """Run a job from blocking code, which in a notebook is itself inside an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, job).result()
    return asyncio.run(job)


class ChangeSignal:
    """Wakes whoever waits for something that a node knows."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Say that something has changed."""
        self._event.set()
        self._event = asyncio.Event()

    async def next(self, max_seconds: float | None = TICK_SECONDS) -> None:
        """Wait for a change. The passing of time is one too."""
        with suppress(TimeoutError):
            async with asyncio.timeout(max_seconds):
                await self._event.wait()

    async def until(self, look: Callable[[], _T | None]) -> _T:
        """Wait until `look` finds something, and return that."""
        while not (found := look()):
            await self.next(None)
        return found

    async def until_other(self, look: Callable[[], object], than: object) -> None:
        """Wait until `look` finds another object."""
        await self.until(lambda: look() is not than)

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Wait for a condition, and say whether it came true in time."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (rest := deadline - time.monotonic()) <= 0:
                return False
            await self.next(min(rest, TICK_SECONDS))
        return True
