import os
import threading

import pytest

from laplacer.problem.hardware import usable_cores
from laplacer.spmv.threads import run_together


def test_tasks_run_side_by_side_and_once_each():
    meeting, ran = threading.Barrier(3, timeout=60), []
    assert run_together([lambda k=k: ran.append(k) or meeting.wait() == 0 for k in range(3)])
    assert sorted(ran) == [0, 1, 2]


def test_the_caller_takes_over_from_a_helper_that_is_held_up():
    held, released, ran_on = threading.Barrier(3, timeout=60), threading.Event(), []
    other = threading.Thread(target=run_together, args=([lambda: held.wait() + released.wait(60)] * 2,))
    other.start()
    held.wait()
    run_together([lambda: ran_on.append(threading.current_thread())] * 2)
    released.set()
    other.join()
    assert ran_on == [threading.current_thread()] * 2


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or usable_cores() < 2, reason="needs Linux cores")
def test_a_helper_keeps_off_one_core_and_the_caller_keeps_all():
    meeting, counts, cores = threading.Barrier(2, timeout=60), [], usable_cores()
    run_together([lambda: counts.append(usable_cores()) or meeting.wait()] * 2)
    assert sorted(counts) == [cores - 1, cores]


def test_an_error_in_a_task_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_together([lambda: False, lambda: 1 / 0])
