"""Working through many jobs, a bounded number at a time."""

from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

Job = TypeVar("Job")


async def work_through(jobs: Iterator[Job], work: Callable[[Job], Awaitable[None]], at_once: int) -> None:
    """Start the jobs in order. The next is made in a thread, since that may mean reading a file."""
    free = anyio.Semaphore(at_once)

    async def run(job: Job) -> None:
        await work(job)
        free.release()

    try:
        async with anyio.create_task_group() as group:
            while (job := await anyio.to_thread.run_sync(next, jobs, None)) is not None:
                await free.acquire()
                group.start_soon(run, job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
