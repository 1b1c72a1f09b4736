"""Changing the copy of a project's source with the user's patches. git applies them."""

import re
from collections.abc import Sequence
from pathlib import Path

from build_tools.descriptions.extension import Patch
from build_tools.making.extension.source import settle
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.git import git_without_repository

_LARGEST = 4 << 20  # It travels in the record.
# As git writes one, as `diff -u` does, and for a source whose line ends are not the patch's.
_WAYS = (("-p1",), ("-p0",), ("-p1", "--ignore-whitespace"), ("-p0", "--ignore-whitespace"))


def read_patch(path: Path) -> Patch:
    if not path.is_file():
        raise UsageError(f"the patch {path} is no file. Name one that `git diff` or `diff -u` wrote.")
    if path.stat().st_size > _LARGEST:
        raise UsageError(f"the patch {path} has over {_LARGEST >> 20} MiB. Build from a folder that is patched.")
    return Patch(path.name, path.read_bytes().decode("latin-1"))


def apply_patches(patches: Sequence[Patch], source: Path) -> None:
    for patch in patches:
        _apply(patch, source)
    if patches:
        settle(source)


def _apply(patch: Patch, source: Path) -> None:
    # An editor may have put a mark before the first line, changed the line ends, or dropped the last one.
    text = re.sub(r"\A[^\x00-\x7f]+", "", patch.content).removesuffix("\n") + "\n"
    saved_with_crlf = text.count("\n") == text.count("\r\n")
    file, failures = source.with_name("change.patch"), []
    file.write_bytes((text.replace("\r\n", "\n") if saved_with_crlf else text).encode("latin-1"))
    for way in _WAYS:
        try:
            git_without_repository(
                source, source, "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn", *way, file
            )
        except ToolError as error:
            failures.append(str(error))
        else:
            return
    for said in failures:
        if failed := re.search(r"patch failed: (.+):(\d+)", said):
            after_name = text[max(0, text.find(failed[1])) :]
            hunks = re.findall(r"(?m)^@@ -(\d+)(.*?@@)", after_name)
            number, rest = next(((n, rest) for n, (line, rest) in enumerate(hunks, 1) if line == failed[2]), (1, ""))
            raise UsageError(
                f"{patch.name} does not apply: hunk {number} of {failed[1]} (@@ -{failed[2]}{rest}) does not match "
                "the source. Make the patch against this release, after the patches before it."
            )
    why = "; ".join(re.findall(r"(?m)^error: (.*)", failures[0])) or failures[0]
    raise UsageError(f"{patch.name} does not apply: {why}. Write it with `git diff`, from the top of the source.")
