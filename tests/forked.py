"""Runs many multi-process checks cheaply: one interpreter imports everything, and forks the ranks.

A check is a function that prepares in the parent and returns what each rank then runs.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch.distributed as dist
from ranks import ENV

PASSED, PATIENCE = "passed", 120


@contextmanager
def started(checks, folder):
    """Yields a function that waits, and then gives `PASSED` or the ranks' tracebacks, by name.

    `checks` are pairs of a file and a name in its `CHECKS`, which has `(ranks, prepare)` for each.
    """
    if not checks:
        yield dict
        return
    command = [sys.executable, __file__, str(folder), *(f"{file}:{name}" for file, name in checks)]
    with (log := folder / "ranks.log").open("w") as output:
        process = subprocess.Popen(command, env=ENV, stdout=output, stderr=output, start_new_session=True)

    def outcomes():
        assert process.wait(timeout=3000) == 0, log.read_text()
        return {name: (folder / f"{name}.txt").read_text() for _, name in checks}

    try:
        yield outcomes
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def fork(count, run):
    """Calls `run(rank)` in each process of a new gloo group, and returns their exit codes."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(count):
            if child := os.fork():
                children.append(child)
                continue
            code = 1
            try:
                if count > 1:
                    meeting = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=PATIENCE)}
                    dist.init_process_group("gloo", f"file://{folder}/store", **meeting)
                run(rank)
                if count > 1:
                    dist.barrier()
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(code)
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def run_group(count, runs, folder):
    """After a failure, the rest go on in a new group."""

    def run_all(rank):
        for name, run in runs.items():
            start = time.process_time()
            try:
                run()
            except BaseException:
                (folder / f"{name}.{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
                os._exit(1)
            (folder / f"{name}.{rank}").write_text(PASSED)
            if count > 1:
                dist.barrier()
            if rank == 0:
                print(f"{name}: {time.process_time() - start:.1f} s on each of {count}", flush=True)

    while runs:
        fork(count, run_all)
        for name in list(runs):
            found = [file.read_text() for file in folder.glob(f"{name}.[0-9]")]
            failures = sorted(set(found) - {PASSED}) or ["a rank was killed"] * (len(found) < count)
            (folder / f"{name}.txt").write_text("\n".join(failures) or PASSED)
            del runs[name]
            if failures:
                break


def main(folder, *checks):
    """The checks for one number of ranks run while those for the next are prepared."""
    checks_in, folder, running = cache(lambda file: runpy.run_path(file)["CHECKS"]), Path(folder), None
    chosen = {name: checks_in(file)[name] for file, _, name in (check.rpartition(":") for check in checks)}
    for count in sorted({count for count, _ in chosen.values()}):
        runs, start = {}, time.process_time()
        for name in (name for name in chosen if chosen[name][0] == count):
            (folder / name).mkdir()
            try:
                runs[name] = chosen[name][1](folder / name)
            except Exception:
                (folder / f"{name}.txt").write_text(traceback.format_exc())
        print(f"preparing for {count}: {time.process_time() - start:.1f} s", flush=True)
        gc.freeze()  # or each rank's collector would walk, and so copy, all that was imported
        if running:
            running.join()
        running = multiprocessing.get_context("fork").Process(target=run_group, args=(count, runs, folder))
        running.start()
    running.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
