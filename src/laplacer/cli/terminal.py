"""Printing. A name or a path in a message must not move the cursor, change colours or forge a line."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from laplacer.errors import escape_controls, escape_message


def show(*lines: str) -> None:
    """Print results, one argument a line."""
    print(*map(escape_controls, lines), sep="\n")


def tell(message: str) -> None:
    """Print to stderr. A terminal that has hung up stops no work."""
    with suppress(OSError):
        print(escape_message(message), file=sys.stderr)


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings without their line of source, and escape the overrides that Hydra logs for each job."""
    make_record = logging.getLogRecordFactory()

    def escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).startswith("hydra"):
            record.msg, record.args = escape_controls(record.getMessage().expandtabs()), ()
        return record

    logging.setLogRecordFactory(escaped_record)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"laplacer: warning: {message}")
            yield
    finally:
        logging.setLogRecordFactory(make_record)
