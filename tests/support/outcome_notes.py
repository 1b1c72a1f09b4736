"""A pytest plugin that names failed tests to the job that runs pytest, and sums up the skipped ones."""

import os
from collections import Counter
from pathlib import Path


class OutcomeNotes:
    def __init__(self):
        # Taken away, or a test that starts a job of its own would write its notes among ours.
        self._file = os.environ.pop("ENGINE_JOB_NOTES", None)
        self._written = set()

    def add_note(self, text):
        """Add a line to the job's row of the summary, and to its JUnit test case."""
        if self._file and text not in self._written:
            self._written.add(text)
            with Path(self._file).open("a", encoding="utf-8", errors="replace") as file:
                print(text, file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self.add_note(f"FAILED {report.nodeid}: {_error_line(report)}")

    pytest_runtest_logreport = pytest_collectreport

    def pytest_terminal_summary(self, terminalreporter):
        # pytest's own summary has a line for each place, and without a GPU those are hundreds.
        skipped = terminalreporter.stats.get("skipped", [])
        for reason, count in Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped).most_common():
            terminalreporter.write_line(f"SKIPPED [{count}] {reason}")


def _error_line(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).splitlines() or [""]
    marked = [line[1:] for line in lines if line.startswith("E ")]
    return (marked or lines)[0].strip()[:400]
