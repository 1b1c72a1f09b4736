"""Installing extensions into an environment, beside the torch that it has."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from build_tools.audit.check import check_wheel
from build_tools.audit.installed import Installed, Torch
from build_tools.audit.report import printable, some
from build_tools.descriptions.host import Host
from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import run_uv
from build_tools.fetch.store import Store
from build_tools.shipping.environment.check import Checker
from build_tools.shipping.environment.cure import REQUEST_FILE, InstallRequest
from build_tools.shipping.environment.offers import Index
from build_tools.shipping.environment.packages import channel_of, files_of
from build_tools.shipping.environment.transaction import Transaction
from build_tools.shipping.environment.wheels import (
    UNCHANGED,
    Builder,
    Wheel,
    built,
    dependencies_of,
    requirement,
    taken,
)
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import to_json

# The audit's other errors, such as a size or a tag that is too bold, do not keep a wheel from working here.
_DAMAGE = ("damage", "archive")


def torch_of(host: Host) -> Torch:
    if not (torch := Installed(host.import_path).torch):
        raise UsageError(
            f"{host.python} has no torch. Install the one that you want first; `install` never chooses it."
        )
    return torch


def install(specs: Sequence[str], host: Host, source: str | Builder) -> list[str]:
    """From the index at an address, or built now. Returns what was installed, as NAME==VERSION."""
    transaction, torch = Transaction(host), torch_of(host)
    is_managed = any(Path(entry, "EXTERNALLY-MANAGED").is_file() for entry in host.import_path)
    if is_managed and not (transaction.prefix / "pyvenv.cfg").is_file():
        raise UsageError(f"{host.python} belongs to the system's package manager. Name a virtual environment.")
    for spec in specs:
        if re.match(r"(?i)torch(?![\w./-])|(.*/)?torch-\d[^/]*\.whl$", spec):
            raise UsageError("`install` never changes torch. Leave it out, or install it with pip or uv.")

    index = None
    if isinstance(source, Builder):
        given = [built(spec, source) for spec in specs]
    else:
        wanted = list(map(requirement, specs))
        index = Index(source, host, channel_of(torch), Store())
        given = [taken(each, index) for each in wanted]
    wheels: dict[str, Wheel] = {}
    for wheel in given:
        if wheel.name == "torch" or wheels.setdefault(wheel.name, wheel) != wheel:
            raise UsageError(f"{wheel.name} is named twice, or is torch itself. Leave one out. {UNCHANGED}")

    with transaction.opened():
        installed = Installed(host.import_path)
        others = dependencies_of(wheels, index, host, installed, torch)
        for wheel in wheels.values():
            _audit(wheel.path, host)
        staged = _stage(wheels, others, transaction, host)
        old = _replaced_files(staged, installed, transaction, torch)
        direct = (canonicalize_name(each.name) for wheel in given for each in wheel.requirements(host))
        _require_loading(staged, {*(wheel.name for wheel in given), *direct}, host)
        transaction.commit(old)
        return [f"{name}=={version}" for name, version in sorted(staged.versions.items())]


def _audit(wheel: Path, host: Host) -> None:
    if not {str(tag) for tag in parse_wheel_filename(wheel.name)[3]}.intersection(host.tags):
        raise ToolError(f"{wheel.name} is not for this Python and machine, which take {host.tags[0]}. {UNCHANGED}")
    for finding in check_wheel(wheel).findings:
        if finding.severity == "error" and finding.check in _DAMAGE:
            raise ToolError(f"{wheel.name} is damaged: {printable(finding.message)} {UNCHANGED}")


@dataclass(frozen=True)
class _Staged:
    folders: list[str]  # its site-packages
    versions: dict[str, str]


def _stage(wheels: Mapping[str, Wheel], others: Sequence[Requirement], transaction: Transaction, host: Host) -> _Staged:
    log.info("Installing into %s", transaction.prefix)
    run_uv(
        Locks.own(),
        *("pip", "install", f"--python={host.python}", f"--prefix={transaction.stage}", "--no-config", "--no-deps"),
        *("--link-mode=copy", *(str(wheel.path) for wheel in wheels.values()), *map(str, others)),
        cure=UNCHANGED,
    )
    for wheel in wheels.values():
        for folder in transaction.stage.glob("lib*/*/*-packages/*.dist-info"):
            if wheel.request and canonicalize_name(folder.name.partition("-")[0]) == wheel.name:
                _record_request(folder, wheel.request)
    folders = [str(folder) for folder in transaction.stage.glob("lib*/*/*-packages")]
    return _Staged(folders, {name: package.version for name, package in Installed(folders).packages.items()})


def _record_request(dist_info: Path, request: InstallRequest) -> None:
    """In place of uv's note of the wheel's path, which is gone soon and would mislead `pip freeze`."""
    content, record = to_json(asdict(request)).encode(), dist_info / "RECORD"
    (dist_info / "direct_url.json").unlink(missing_ok=True)
    (dist_info / REQUEST_FILE).write_bytes(content)
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    gone = (f"{dist_info.name}/{name}," for name in ("direct_url.json", REQUEST_FILE))
    rows = re.sub(rf"(?m)^({'|'.join(map(re.escape, gone))}).*\n?", "", record.read_text(encoding="utf-8"))
    record.write_text(f"{dist_info.name}/{REQUEST_FILE},sha256={digest},{len(content)}\n{rows}", encoding="utf-8")


def _require_loading(staged: _Staged, needed: set[str], host: Host) -> None:
    """A dependency may be an extension for another torch. One further down is often an add-on that may be absent."""
    checker = Checker(replace(host, import_path=[*staged.folders, *host.import_path]))
    for verdict in filter(None, map(checker.verdict, staged.versions)):
        problems = "".join(f"\n  {printable(each)}" for each in verdict.problems)
        if problems and verdict.name in needed:
            raise ToolError(
                f"{verdict.name} {verdict.version} would not work in this environment:{problems}\n{UNCHANGED}"
            )
        if problems:
            log.warning("%s, which only a dependency asks for, will not load here:%s", verdict.name, problems)
        for note in verdict.notes:
            log.warning("%s will not load on this machine as it is. %s", verdict.name, printable(note))


def _replaced_files(staged: _Staged, installed: Installed, transaction: Transaction, torch: Torch) -> list[Path]:
    """Those of the releases that are there now. One in another folder of the import path is merely hidden."""
    old: list[Path] = []
    for name in staged.versions:
        package = installed.packages.get(name)
        if package and Path(str(package.locate_file(""))).resolve().is_relative_to(transaction.prefix.resolve()):
            if package.read_text("RECORD") is None:
                raise UsageError(f"the installed {name} does not list its files. Uninstall it first. {UNCHANGED}")
            old += [path for path in files_of(package) if path.is_relative_to(transaction.prefix)]
    if torchs := [str(path) for path in (*old, *transaction.staged()) if path.is_relative_to(torch.folder)]:
        raise ToolError(f"that would change torch's own folder, at {some(torchs)}. {UNCHANGED}")
    return old
