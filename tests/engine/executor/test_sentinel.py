import signal
import subprocess
import sys

RANK = """
import os, signal
from engine.executor import sentinel

def the_place():
    os.kill(os.getpid(), signal.SIGSTOP)

pipe = sentinel.post("3", 0.1)
"""
CROWDED = """
import threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
for _ in range(8):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
os.nice(19)
the_place()
"""


def test_a_stopped_rank_shows_its_stack_and_is_ended_with_nobody_else_near():
    run = subprocess.run([sys.executable, "-c", RANK + "the_place()"], capture_output=True, text=True, check=False)
    assert -run.returncode > signal.SIGRTMIN
    assert "Rank 3 was stopped" in run.stderr
    assert "in the_place" in run.stderr


def test_the_main_thread_stands_still_while_its_stack_is_written():
    """It does if it is the one to write. Here the others wake before it."""
    run = subprocess.run([sys.executable, "-c", RANK + CROWDED], capture_output=True, text=True, check=False)
    assert "in the_place" in run.stderr.partition("Current thread")[2].partition("\n\n")[0]


def test_the_sentinel_leaves_with_its_rank():
    """It holds the rank's standard error, which is read to its end."""
    run = subprocess.run([sys.executable, "-c", RANK], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")
