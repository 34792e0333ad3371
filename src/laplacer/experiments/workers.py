"""Long-lived worker processes. One that dies fails only its own job, and is replaced."""

# The pools of concurrent.futures and joblib fail all their work when one process dies. Pebble's does not, but
# it drops unread results when it is stopped, and its new workers hear Ctrl-C until they have started.

import multiprocessing
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from laplacer.errors import LaplacerError
from laplacer.experiments.measure import Outcome, failure
from laplacer.interrupts import ctrl_c_ignored, interrupts_deferred, is_stopping

Job = TypeVar("Job")  # a cell or a training
Work = Callable[[Job], Outcome]
Save = Callable[[Job, Outcome], None]
Outcomes = Generator[tuple[Job, Outcome], None, None]


def in_this_process(jobs: Sequence[Job], work: Work[Job], save: Save[Job]) -> Outcomes[Job]:
    for job in jobs:
        outcome = work(job)
        with interrupts_deferred():
            save(job, outcome)
        yield job, outcome


def _end_with_parent() -> None:
    """Exit when the parent does, so that a killed run takes no core from the run that resumes it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent is gone
        work, jobs = connection.recv()
        while True:
            connection.send(work(jobs[connection.recv()]))


def _packed(work: Work[Job], jobs: Sequence[Job]) -> bytes:
    try:
        return pickle.dumps((work, jobs))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise LaplacerError(
            f"a placer or cost model cannot be sent to a worker process ({error}). "
            "Make that part inside `place` instead of `__init__`."
        ) from None


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # threads do not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        with ctrl_c_ignored():  # inherited: Ctrl-C reaches the whole group, and the parent acts
            self.process.start()
        theirs.close()
        self.index: int | None = None

    def give(self, work: Work[Job], jobs: Sequence[Job], index: int) -> None:
        is_first, self.index = self.index is None, index
        with suppress(ConnectionError):  # `result` reports its death
            if is_first:
                self.connection.send_bytes(_packed(work, jobs))
            self.connection.send(index)

    def result(self) -> Outcome:
        try:
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return failure(f"its process died with status {self.process.exitcode}. Was it out of memory?")
        return outcome

    def unread_result(self) -> Outcome | None:
        """What a killed worker had already sent."""
        self.process.join()
        with suppress(EOFError, OSError):
            return self.connection.recv() if self.connection.poll() else None
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def in_workers(jobs: Sequence[Job], work: Work[Job], save: Save[Job], count: int) -> Outcomes[Job]:
    waiting = deque(range(len(jobs)))
    workers: list[_Worker] = []
    try:
        workers.extend(_Worker() for _ in range(min(count, len(jobs))))
        for worker in workers:
            worker.give(work, jobs, waiting.popleft())
        while workers:
            ready = wait([worker.connection for worker in workers])
            worker = next(one for one in workers if one.connection in ready)
            with interrupts_deferred():
                job, outcome = jobs[worker.index or 0], worker.result()
                if not (is_stopping() and outcome.get("error")):  # the signal may have reached the worker too
                    save(job, outcome)
            if not (waiting and worker.process.is_alive()):
                worker.stop()
                workers.remove(worker)
                if waiting:
                    workers.append(worker := _Worker())
            if waiting:
                worker.give(work, jobs, waiting.popleft())
            yield job, outcome
    finally:
        with interrupts_deferred():
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                finished = worker.unread_result()
                worker.stop()
                if finished:
                    with suppress(LaplacerError):  # what ended the run is the error to report
                        save(jobs[worker.index or 0], finished)
