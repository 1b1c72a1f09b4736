"""Ends a rank of torchrun's that stays stopped. It cannot do so itself, and its peers may be on other machines.

This file also runs as a script, in a process of its own, so it imports only from the standard library.
"""

import ctypes
import faulthandler
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

# A real-time signal, since programs and job schedulers have their own uses for SIGUSR1 and SIGUSR2.
_LAST_SIGNAL = signal.SIGRTMAX - 4
_TGKILL = {"x86_64": 234, "aarch64": 131}  # glibc has a function for this system call only from 2.30
_NAP_SECONDS = 0.2
DUMP_SECONDS = 5


def dump_stacks_when_ended(descriptor: int) -> None:
    """Makes `end` write this process's stacks there, even if it holds the GIL or waits in native code."""
    faulthandler.register(_LAST_SIGNAL, descriptor, all_threads=True, chain=True)


def end(pid: int) -> None:
    """In this order, a stopped process shows where it was stopped.

    The signal is for the main thread. If another took it, the main one would run on while its stack was being read.
    """
    ctypes.CDLL(None).syscall(_TGKILL[os.uname().machine], pid, pid, _LAST_SIGNAL)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def post(rank: str, seconds: float) -> IO[bytes]:
    """Start this process's sentinel, which stays until the returned pipe is closed."""
    dump_stacks_when_ended(2)
    command = [sys.executable, "-I", "-S", __file__, rank, str(os.getpid()), str(seconds)]
    starter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    starter.wait()
    assert starter.stdin is not None
    return starter.stdin


def _guard(rank: str, pid: int, seconds: float) -> None:
    naps = 0
    while not select.select([sys.stdin], [], [], _NAP_SECONDS)[0]:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        naps = naps + 1 if state == b"T" else 0
        if naps * _NAP_SECONDS > seconds:
            print(f"error: Rank {rank} was stopped for {seconds:g} s, and is ended. It was here:", file=sys.stderr)
            end(pid)
            if not select.select([sys.stdin], [], [], DUMP_SECONDS)[0]:
                os.kill(pid, signal.SIGKILL)
            return


# The fork makes it no child of the rank's, whose program may wait for all of those.
if __name__ == "__main__" and not os.fork():
    # torchrun sends these to a rank's whole process group, where a stopped rank does not act on them.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # The rank is gone.
        _guard(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
