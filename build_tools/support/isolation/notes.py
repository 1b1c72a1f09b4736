"""What a job says beside its exit status, and how that reaches a person: in a table, or in a Buildkite annotation."""

import html
import logging
import os
import re
from collections.abc import Sequence

from build_tools.support import buildkite
from build_tools.support.errors import ToolError
from build_tools.support.isolation.job import NOTE_VARIABLE, add_note
from build_tools.support.process import run

logger = logging.getLogger(__name__)

# How a note starts, after the names of the jobs that passed it on. tests/support/outcome_notes.py writes the first.
FAILED, STAND_IN = "FAILED ", "stand-in weights"

# These keep an annotation far below Buildkite's limit of 1 MiB.
_MOST_NOTES, _LONGEST_NOTE = 50, 1000
_ERROR_LINE = re.compile(r"^(?:FAILED |ERROR |error: ).*", re.MULTILINE)


def has_note(notes: Sequence[str], kind: str) -> bool:
    return any(note.startswith(kind) or f": {kind}" in note for note in notes)


def errors_in(output: str) -> list[str]:
    """For a job that named no failed test itself: the lines of pytest's summary, and the verbs' own errors."""
    return list(dict.fromkeys(line.strip() for line in _ERROR_LINE.findall(output)))


def shortened(notes: Sequence[str]) -> list[str]:
    rest = [f"and {len(notes) - _MOST_NOTES} more, which the log has"] if len(notes) > _MOST_NOTES else []
    return [note[:_LONGEST_NOTE] for note in notes[:_MOST_NOTES]] + rest


def pass_on(notes: Sequence[str], *, failed: bool) -> None:
    """Give notes to the job that this process is part of, or else to the page of the Buildkite build."""
    if os.environ.get(NOTE_VARIABLE):
        for note in notes:
            add_note(note)
    elif notes and buildkite.is_job():
        _annotate(shortened(notes), "error" if failed else "warning")


def _annotate(notes: Sequence[str], style: str) -> None:
    # Inside <pre>, Markdown reads nothing.
    text = "\n".join([os.environ.get("BUILDKITE_LABEL", "A step"), *(f"  {note}" for note in notes)])
    context = f"--context=notes-{os.environ.get('BUILDKITE_JOB_ID', '')}"
    try:
        run(["buildkite-agent", "annotate", f"--style={style}", context], stdin=f"<pre>{html.escape(text)}</pre>\n")
    except ToolError as error:  # The step's own result matters more.
        logger.warning("Warning: the build could not be annotated: %s", error)
