"""Long computations side by side. Unlike an executor's, they report progress and stop at once."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from disagg_server.common.core.errors import StartupError

Result = TypeVar("Result")
Progress = Callable[[], object]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(
    tasks: Sequence[Callable[[Progress], Result]], jobs: int, progress: Progress
) -> list[Result]:
    """Tasks and their results must pickle."""
    if jobs == 1 or len(tasks) == 1:
        return [task(progress) for task in tasks]
    context = multiprocessing.get_context("spawn")
    waiting = deque(enumerate(tasks))
    running: dict[Connection, int] = {}
    results: dict[int, Result] = {}
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < jobs:
                number, task = waiting.popleft()
                ours, theirs = context.Pipe(duplex=False)
                child = context.Process(target=_run, args=(task, theirs), daemon=True)
                with theirs:
                    child.start()
                for clean_up in (ours.close, child.join, child.kill):
                    stack.callback(clean_up)
                running[ours] = number
            ready = wait(list(running))
            for pipe in [each for each in running if each in ready]:
                try:
                    message = pipe.recv()
                except EOFError:
                    raise StartupError(
                        "a simulating process died. If memory ran out, lower --jobs."
                    ) from None
                if message:
                    results[running.pop(pipe)] = message[0]
                else:
                    progress()
    return [results[number] for number in range(len(tasks))]


def _run(task: Callable[[Progress], object], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends us
    with suppress(BrokenPipeError):  # the parent is gone
        pipe.send([task(lambda: pipe.send([]))])
