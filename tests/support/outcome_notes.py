"""A pytest plugin that names failed and flaky tests: in the summary, in JUnit XML, and to the job that runs pytest."""

import os
from collections import Counter
from pathlib import Path

import pytest


class OutcomeNotes:
    def __init__(self):
        # Taken away, or a test that starts a job of its own would write its notes among ours.
        self._file = os.environ.pop("ENGINE_JOB_NOTES", None)
        self._written = set()
        self._first_errors = {}
        self._failed = set()
        self._flaky = {}

    def add_note(self, text):
        """Add a line to the job's row of the summary, and to its JUnit test case."""
        if self._file and text not in self._written:
            self._written.add(text)
            with Path(self._file).open("a", encoding="utf-8", errors="replace") as file:
                print(text, file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self.add_note(f"FAILED {report.nodeid}: {_error_line(report)}")

    @pytest.hookimpl(tryfirst=True)  # before the JUnit writer reads the properties
    def pytest_runtest_logreport(self, report):
        name = report.nodeid
        if report.outcome == "rerun":
            self._first_errors.setdefault(name, _error_line(report))
        elif report.failed:
            self._failed.add(name)
            self.add_note(f"FAILED {name}: {_error_line(report)}")
        elif report.when == "call" and name in self._first_errors:
            self._flaky[name] = self._first_errors[name]
        elif report.when == "teardown" and name in self._flaky and name not in self._failed:
            report.user_properties.append(("flaky", self._flaky[name]))
            self.add_note(f"FLAKY {name}: {self._flaky[name]}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        if report.when == "call" and report.passed and report.nodeid in self._first_errors:
            return "flaky", "K", ("FLAKY", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter):
        # pytest's own summary has a line for each place, and without a GPU those are hundreds.
        skipped = terminalreporter.stats.get("skipped", [])
        for reason, count in Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped).most_common():
            terminalreporter.write_line(f"SKIPPED [{count}] {reason}")
        for name, error in self._flaky.items():
            terminalreporter.write_line(f"FLAKY {name}: {error}", yellow=True)


def _error_line(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).splitlines() or [""]
    marked = [line[1:] for line in lines if line.startswith("E ")]
    return (marked or lines)[0].strip()[:400]
