"""Long-lived worker processes. One that dies fails only its own cell, and is replaced."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from laplacer.experiments.grid import Cell
from laplacer.experiments.measure import Outcome, failure, measure

Save = Callable[[Cell, Outcome], None]


def in_this_process(cells: Sequence[Cell], save: Save) -> Iterator[tuple[Cell, Outcome]]:
    for cell in cells:
        save(cell, outcome := measure(cell))
        yield cell, outcome


def _end_with_parent() -> None:
    """The cell of a killed run must not take a core from the run that resumes it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent acts on it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent is gone
        cells = connection.recv()
        while True:
            connection.send(measure(cells[connection.recv()]))


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # threads do not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()
        self.index: int | None = None

    def give(self, cells: Sequence[Cell], index: int) -> None:
        with suppress(ConnectionError):  # `result` reports its death
            if self.index is None:
                self.connection.send(cells)
            self.connection.send(index)
        self.index = index

    def result(self) -> Outcome:
        try:
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return failure(f"its process died with status {self.process.exitcode}. Was it out of memory?")
        return outcome

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def in_workers(cells: Sequence[Cell], save: Save, count: int) -> Iterator[tuple[Cell, Outcome]]:
    waiting = deque(range(len(cells)))
    workers = [_Worker() for _ in range(min(count, len(cells)))]
    try:
        for worker in workers:
            worker.give(cells, waiting.popleft())
        while workers:
            ready = wait([worker.connection for worker in workers])
            worker = next(one for one in workers if one.connection in ready)
            cell, outcome = cells[worker.index or 0], worker.result()
            save(cell, outcome)
            if not (waiting and worker.process.is_alive()):
                worker.stop()
                workers.remove(worker)
                if waiting:
                    workers.append(worker := _Worker())
            if waiting:
                worker.give(cells, waiting.popleft())
            yield cell, outcome
    finally:
        for worker in workers:
            worker.stop()
