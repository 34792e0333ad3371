"""Ctrl-C: holding it back while files are written, and noticing it where libraries would hide it."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from laplacer.errors import LaplacerError

_RETRY_SECONDS = 0.05


@contextmanager
def ctrl_c_goes_to(handler: Any) -> Iterator[None]:
    """Only the main thread gets signals, and a process that ignores Ctrl-C goes on doing so."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    pressed = []
    with ctrl_c_goes_to(lambda *_: pressed.append(True)):
        yield
    if pressed:
        raise KeyboardInterrupt


@contextmanager
def ctrl_c_noticed() -> Iterator[None]:
    """An import turns a `KeyboardInterrupt` into other errors, and a finalizer or a callback drops it."""
    pressed, report = [], sys.unraisablehook

    def interrupt(*_: object) -> None:
        pressed.append(True)
        raise KeyboardInterrupt

    def press_again(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
        elif not pressed:
            report(dropped)

    sys.unraisablehook = press_again
    try:
        with ctrl_c_goes_to(interrupt):
            yield
    except Exception as error:
        if pressed:  # a refusal may still tell where the plan went
            raise KeyboardInterrupt(error if isinstance(error, LaplacerError) else "") from None
        raise
    finally:
        sys.unraisablehook = report
    if pressed:
        raise KeyboardInterrupt
