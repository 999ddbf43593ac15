"""What the background loops have in common."""

import asyncio
import contextlib


def is_cancelled() -> bool:
    """A loop must ask, since the Redis and HTTP clients can swallow a cancellation."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def first_error(error: BaseException) -> BaseException:
    """The one that ended a task group, or groups within groups."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
