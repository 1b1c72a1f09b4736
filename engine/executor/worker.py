"""The main function of a rank's process. It imports little, so that it watches its parent from the start."""

import contextlib
import faulthandler
import os
import signal
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from engine.common import logs
from engine.errors import CrashError, EngineError, full_temporary_folder
from engine.executor import sentinel


def main(commands_fd: int, lifeline_fd: int, stacks_fd: int) -> NoReturn:
    for descriptor in (commands_fd, lifeline_fd, stacks_fd):
        os.set_inheritable(descriptor, False)
    commands, lifeline = Connection(commands_fd), Connection(lifeline_fd)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    sentinel.dump_stacks_when_ended(stacks_fd)
    try:
        logs.configure()
        _serve(commands)
    except EOFError:
        pass
    except EngineError as error:
        lifeline.send(error)
    except BaseException as error:
        crash = CrashError(f"A rank failed, so the engine has stopped.\n{traceback.format_exc()}")
        lifeline.send(full_temporary_folder(error) or crash)
    finally:
        # An orderly exit would wait for the other ranks.
        os._exit(1)


def _serve(commands: Connection) -> NoReturn:
    target, *arguments = commands.recv()
    served = target(*arguments)
    commands.send(None)
    while True:
        method, arguments, reply = commands.recv()
        result = getattr(served, method)(*arguments)
        if reply:
            commands.send(result)


def _die_with_parent(lifeline: Connection) -> NoReturn:
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv()
    os._exit(1)
