"""The command line: `laplacer VERB key=value ...`. After the verb, everything is Hydra.

A verb is one row of `VERBS` and one module of that name in this folder. The module holds a dataclass
`Config`, with fields made by `schema.key`, and `run(config)`. Its docstring is the verb's help.
"""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from laplacer import __version__
from laplacer.cli.process import set_up_process
from laplacer.cli.terminal import plain_messages, tell
from laplacer.errors import NO_SPACE, LaplacerError, suggest
from laplacer.interrupts import Interrupted, interrupts_noticed

VERBS = {
    "place": "find a plan for a graph on a cluster",
    "evaluate": "score a saved plan again, also on another cluster or cost model",
    "bench": "run an experiment: many placers, graphs and seeds, resumably",
    "tables": "rebuild an experiment's tables and plots from its results.csv",
    "leaderboard": "score a placer or a folder of plans on the frozen benchmark, and rank the entries",
    "train": "train one policy over many graphs and clusters",
    "profile": "time a model's ops and the copies between devices on this machine",
    "spmv": "split a sparse matrix's product among devices, each block in its best format",
    "list": "show the bundled graphs, clusters, placers, cost models and experiments",
}

_USAGE = """\
usage: laplacer VERB [key=value ...] [Hydra's options]

Device placement for neural networks: which op runs on which GPU, and in what order.

{verbs}

  laplacer place graph=inception_v3 cluster=4xV100-pcie budget.seconds=20 out=out/inception

`laplacer VERB --help` lists a verb's keys."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns the exit status: 1 for a refusal, 128 and its number after a signal."""
    verb, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if argv is None:
        set_up_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        with interrupts_noticed(), plain_messages():
            _run(verb, arguments)
            sys.stdout.flush()
    except LaplacerError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("this machine ran out of memory. Use fewer ops, micro-batches or devices.")
    except KeyboardInterrupt as error:
        _close_stdout()  # after SIGHUP, nobody reads it
        number = error.signal_number if isinstance(error, Interrupted) else signal.SIGINT
        return _fail(f"interrupted. {error}".strip(), 128 + number)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _close_stdout()
        return 141
    except OSError as error:  # from printing, or from a library's cache
        if error.errno not in NO_SPACE:
            raise
        _close_stdout()
        return _fail(f"the output or a cache cannot be written ({error}). Free some space.")
    return 0


def _run(verb: str, arguments: Sequence[str]) -> None:
    if verb in ("--help", "-h", "help"):
        print(_USAGE.format(verbs="\n".join(f"  {name:<13}{job}" for name, job in VERBS.items())))
    elif verb == "--version":
        print(f"laplacer {__version__}")
    elif verb in VERBS:
        from laplacer.cli.driver import drive

        drive(verb, arguments)
    else:
        raise LaplacerError(f"{verb!r} is no verb, and a verb comes first. {suggest(verb, VERBS)}")


def _fail(message: str, status: int = 1) -> int:
    tell(f"laplacer: {message}")
    return status


def _close_stdout() -> None:
    """Python would try to flush it again as it exits, and report that too."""
    with suppress(OSError):
        sys.stdout.flush()
        return
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
