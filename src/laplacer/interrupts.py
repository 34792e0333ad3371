"""Ctrl-C, SIGTERM and SIGHUP: holding them back while files are written, and never missing one.

Each becomes a `KeyboardInterrupt`, so code that keeps its work on Ctrl-C keeps it on all three. Only the
command line asks for that. A signal that the program ignores or handles itself stays the program's.
"""

import _thread
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from laplacer.errors import LaplacerError

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RETRY_SECONDS = 0.05
_REPEAT_SECONDS = 10  # `timeout` and a closing terminal signal twice, and the second must not spoil the save


class Interrupted(KeyboardInterrupt):
    """A command was stopped. Its text, if any, tells what became of the work."""

    signal_number: int = signal.SIGINT


@dataclass
class _Signals:
    """What has arrived. Handlers belong to the whole process, and so does this."""

    held: list[int] = field(default_factory=list)
    raised: list[int] = field(default_factory=list)
    raised_at: float = -math.inf


_signals = _Signals()


def is_stopping() -> bool:
    """Whether a signal has asked this command to stop, even one that is still held back."""
    return bool(_signals.held or _signals.raised)


@contextmanager
def _handled_by(handler: Any, replaces: Callable[[int, Any], bool]) -> Iterator[bool]:
    """Yields whether any handler was replaced. Only the main thread gets signals."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _SIGNALS if is_main and replaces(number, signal.getsignal(number))]
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.getsignal(number))
            signal.signal(number, handler)
        yield bool(numbers)


@contextmanager
def ctrl_c_ignored() -> Iterator[None]:
    """A process that is started inside goes on ignoring it."""
    with _handled_by(signal.SIG_IGN, lambda number, before: number == signal.SIGINT and callable(before)):
        yield


def _hold(number: int, _: object) -> None:
    _signals.held.append(number)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Signals that arrive inside reach their handlers at the end, whoever installed those."""
    is_outermost, reason = False, ""
    try:
        with _handled_by(_hold, lambda _, before: callable(before) and before is not _hold) as is_outermost:
            yield
    except LaplacerError as error:
        reason = str(error)
        raise
    finally:
        if is_outermost:
            held, _signals.held = _signals.held, []
            try:
                for number in dict.fromkeys(held):
                    signal.raise_signal(number)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(reason) from None  # a refusal may tell where the work went


def _interrupt(number: int, _: object) -> None:
    if number == signal.SIGINT or time.monotonic() - _signals.raised_at > _REPEAT_SECONDS:
        _signals.raised.append(number)
        _signals.raised_at = time.monotonic()
        raise KeyboardInterrupt


@contextmanager
def before_interrupt(prepare: Callable[[], None]) -> Iterator[None]:
    """Within `interrupts_noticed`, call `prepare` before the code inside gets its `KeyboardInterrupt`."""

    def prepare_and_interrupt(number: int, frame: object) -> None:
        try:
            _interrupt(number, frame)
        except KeyboardInterrupt:
            prepare()
            raise

    with _handled_by(prepare_and_interrupt, lambda _, before: before is _interrupt):
        yield


def _is_default(number: int, handler: Any) -> bool:
    return handler in (signal.SIG_DFL, signal.default_int_handler)


@contextmanager
def interrupts_noticed() -> Iterator[None]:
    """Raise `Interrupted` after any of the signals, even if a library hid the `KeyboardInterrupt`.

    An import turns it into other errors, and a finalizer or a callback drops it.
    """
    raised, report, is_outermost = _signals.raised, sys.unraisablehook, False

    def send_again(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            _signals.raised_at = -math.inf
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, raised[-1:]).start()
        elif not raised:
            report(dropped)

    sys.unraisablehook = send_again
    try:
        with _handled_by(_interrupt, _is_default) as is_outermost:
            yield
            if raised:
                raise KeyboardInterrupt
    except (Exception, KeyboardInterrupt) as error:
        if not raised:
            raise
        stop = Interrupted(str(error) if isinstance(error, LaplacerError | KeyboardInterrupt) else "")
        stop.signal_number = raised[0]
        raise stop from None
    finally:
        sys.unraisablehook = report
        if is_outermost:
            _signals.raised, _signals.raised_at = [], -math.inf
