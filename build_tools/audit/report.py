"""The result of an audit, as JSON for programs and as text for people."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

FORMAT_VERSION = 1
MEGABYTE = 1_000_000
_FINDINGS_SHOWN = 50


@dataclass(frozen=True)
class Finding:
    """An error makes the wheel wrong; a warning is something that its user should know."""

    severity: Literal["error", "warning"]
    check: str
    message: str
    members: tuple[str, ...] = ()  # that cause it
    group: str = ""  # what the text says in place of several warnings that have the same

    def __str__(self) -> str:
        return printable(f"{self.severity} [{self.check}] {self.message}")


@dataclass(frozen=True)
class MemberSize:
    """A member's size in bytes, in the archive and unpacked."""

    name: str
    packed: int
    unpacked: int


@dataclass(frozen=True)
class GpuCode:
    """Architectures such as "9.0" or "9.0a"."""

    machine_code: list[str]
    ptx: list[str]

    def __str__(self) -> str:
        return " ".join(self.machine_code + [f"PTX {name}" for name in self.ptx]) or "none"


@dataclass
class Report:
    """Everything that the audit found. The dictionaries are keyed by member, except `missing_libraries`."""

    wheel: str
    size: int
    size_limit: int
    largest_members: list[MemberSize]
    declared_tags: list[str]
    real_tag: str | None = None
    missing_libraries: dict[str, list[str]] = field(default_factory=dict)  # library: the members that need it
    cuda_major: dict[str, int] = field(default_factory=dict)
    embedded_architectures: dict[str, GpuCode] = field(default_factory=dict)
    declared_architectures: GpuCode | None = None
    unstable_torch_symbols: dict[str, list[str]] = field(default_factory=dict)
    search_paths: dict[str, list[str]] = field(default_factory=dict)
    build_paths: dict[str, list[str]] = field(default_factory=dict)
    against: dict[str, str] = field(default_factory=dict)  # the environment, if it was held against one
    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def error(self, check: str, message: str, members: Iterable[str] = ()) -> None:
        """Record a finding that fails the audit."""
        self.findings.append(Finding("error", check, message, tuple(members)))

    def warn(self, check: str, message: str, members: Iterable[str] = (), group: str = "") -> None:
        """Record a finding that does not."""
        self.findings.append(Finding("warning", check, message, tuple(members), group))

    def document(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, "passed": self.passed, **asdict(self)}

    def to_text(self) -> str:
        """A summary, then the findings with errors first."""
        lines = [self.wheel]
        for label, values in self._rows():
            for index, value in enumerate(list(values) or ["none"]):
                lines.append(f"  {'' if index else label:<24}{value}")
        findings = sorted(self._grouped(), key=lambda finding: finding.severity)
        lines += ["", *map(str, findings[:_FINDINGS_SHOWN])]
        if len(findings) > _FINDINGS_SHOWN:
            lines.append(f"... and {len(findings) - _FINDINGS_SHOWN} more findings, which --json lists")
        errors = sum(finding.severity == "error" for finding in findings)
        lines.append(f"{'passed' if self.passed else 'FAILED'}: {errors} errors, {len(findings) - errors} warnings")
        return "\n".join(map(printable, lines))

    def _grouped(self) -> Iterator[Finding]:
        groups: dict[object, list[Finding]] = {}
        for index, finding in enumerate(self.findings):
            groups.setdefault((finding.check, finding.group) if finding.group else index, []).append(finding)
        for first, *others in groups.values():
            members = dict.fromkeys(member for finding in (first, *others) for member in finding.members)
            message = f"{len(others) + 1} times: {first.group}. See {several(members)}; --json lists each."
            yield replace(first, message=message) if others else first

    def _rows(self) -> Iterator[tuple[str, Iterable[str]]]:
        intact = all(finding.check != "record" for finding in self.findings)
        yield "Size", [f"{megabytes(self.size)} (limit {megabytes(self.size_limit)})"]
        yield "Largest members", (f"{megabytes(each.packed):>9}  {each.name}" for each in self.largest_members)
        yield "Declared tag", self.declared_tags
        yield "Real tag", [self.real_tag or "no Linux binaries"]
        yield "Needed, not shipped", self.missing_libraries
        yield "CUDA major version", (f"{major}  {name}" for name, major in self.cuda_major.items())
        yield "GPU code embedded", (f"{code}  {name}" for name, code in self.embedded_architectures.items())
        yield "GPU code declared", [str(self.declared_architectures or "none")]
        yield "Unstable torch ABI", self.unstable_torch_symbols
        yield "RPATH", sorted({path or '""' for paths in self.search_paths.values() for path in paths})
        yield "Build paths", self.build_paths
        yield "RECORD", ["intact" if intact else "does not match"]
        yield from ((label, [value]) for label, value in self.against.items())


def megabytes(size: int) -> str:
    """A size for people."""
    return f"{size / MEGABYTE:.1f} MB"


def some(items: Iterable[str]) -> str:
    """The first, and a count of the others."""
    return several(items, shown=1)


def several(items: Iterable[str], shown: int = 3) -> str:
    """The first few, and a count of the others."""
    names = list(items)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def printable(text: str) -> str:
    """Escape control characters, so that a member's name cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
