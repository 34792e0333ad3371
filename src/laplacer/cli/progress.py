"""Progress bars on the terminal's stderr. In a pipe or a log they draw nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from laplacer.placers import Budget
from laplacer.problem.units import format_seconds
from laplacer.search import Search, clock, observing

_REDRAWS_PER_SECOND = 4  # drawing takes the interpreter's lock from the search


def progress_bar() -> Progress:
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # older releases of rich end a disabled bar with a blank line
    return Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=_REDRAWS_PER_SECOND,
    )


@contextmanager
def watching(budget: Budget) -> Iterator[None]:
    """Show how much of the budget the searches inside have spent, and their best step time."""
    searches: dict[Search, None] = {}
    shown = -1.0

    def show(search: Search) -> None:
        nonlocal shown
        searches[search] = None
        if (now := clock.now()) - shown < 1 / _REDRAWS_PER_SECOND:
            return
        shown, evaluations = now, sum(one.evaluations for one in searches)
        spent = max(
            (now - next(iter(searches)).began) / budget.seconds if budget.seconds else 0,
            evaluations / budget.evaluations if budget.evaluations else 0,
        )
        times = [one.incumbent.step_time for one in searches if one.fits]
        best = f"best {format_seconds(min(times))} (Ctrl-C keeps it)" if times else "nothing fits yet"
        bar.update(task, total=1, completed=min(spent, 0.99), description=f"{evaluations:,} plans, {best}")

    with progress_bar() as bar, observing(show):
        task = bar.add_task("starting", total=None)
        yield
