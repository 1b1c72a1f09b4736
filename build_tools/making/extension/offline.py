"""Runs the command in its arguments with no network. It is a script, and imports nothing of ours.

A network namespace does that where the system lets a user make one. Many containers do not, and there a seccomp
filter refuses every socket that could leave the machine.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import subprocess
import sys

REFUSED = "this system allows neither a network namespace nor a seccomp filter"

_UNSHARE = ("unshare", "--map-current-user", "--net")
# By processor: how the kernel names it, and the number of socket(2).
_PROCESSORS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP, _X32_CALLS = 425, 0x40000000  # other ways to a socket
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_CALL, _PROCESSOR, _FIRST_ARGUMENT = 0, 4, 16  # offsets in seccomp_data
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def _can_unshare() -> bool:
    try:
        return subprocess.run([*_UNSHARE, "true"], env={"PATH": os.defpath}, capture_output=True).returncode == 0
    except OSError:
        return False


def _refuse_sockets() -> bool:
    processor, socket_call = _PROCESSORS[platform.machine()]
    # Each is an operation, how many to skip if it holds and if not, and its operand.
    program = [
        (_LOAD, 0, 0, _PROCESSOR),
        (_IF_EQUAL, 0, 9, processor),
        (_LOAD, 0, 0, _CALL),
        (_IF_AT_LEAST, 7, 0, _X32_CALLS),
        (_IF_EQUAL, 6, 0, _IO_URING_SETUP),
        (_IF_EQUAL, 0, 4, socket_call),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 2, 0, socket.AF_UNIX),
        (_IF_EQUAL, 1, 0, socket.AF_NETLINK),
        (_RETURN, 0, 0, _FAIL | errno.ENETUNREACH),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    return bool(
        prctl(_PR_SET_SECCOMP, word(_MODE_FILTER), struct.pack("HP", len(program), ctypes.addressof(code))) == 0
    )


def main(command: list[str]) -> None:
    os.umask(0o022)
    if _can_unshare():
        command = [*_UNSHARE, *command]
    elif not _refuse_sockets():
        sys.exit(f"error: {REFUSED}")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
