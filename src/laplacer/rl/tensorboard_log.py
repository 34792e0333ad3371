"""A training run's curves as TensorBoard's events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from laplacer.errors import import_extra
from laplacer.problem.files import cannot_write
from laplacer.rl.curves import Curves, Figures

Log = Callable[[str, int, Figures], None]
_SUFFIX = ".laplacer"  # tells our event files from any others in the folder
_FLUSH_SECONDS = 5


@contextmanager
def tensorboard_log(folder: Path, earlier: Curves) -> Iterator[Log]:
    """One file replaces those of earlier runs, which may hold steps that no checkpoint kept."""
    import_extra("tensorboard", "tensorboard")
    writer_class = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            path.unlink()
        # `purge_step` makes a TensorBoard that is already watching drop what it read from those.
        writer = writer_class(str(folder), purge_step=0, flush_secs=_FLUSH_SECONDS, filename_suffix=_SUFFIX)
    except OSError as error:
        raise cannot_write(folder, error) from None

    def log(stage: str, step: int, figures: Figures) -> None:
        for name, value in figures.items():
            writer.add_scalar(f"{stage}/{name}", value, step)

    with writer:
        for row in earlier:
            log(*row)
        yield log
