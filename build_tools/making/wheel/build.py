"""Building the wheel that ships: assemble it out of sight, audit it, and only then hand it over."""

import re
import zipfile
from pathlib import Path

from filelock import FileLock

from build_tools.descriptions.project import Project
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.source import warn_of_ignored_version
from build_tools.making.wheel.tree import read_tree
from build_tools.native.plan import REMOTE_CACHE
from build_tools.native.toolchain import warn_of_ignored_variables
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.files import explained_os_errors, move, sha256_file, write_text


def start_build(project: Project, options: BuildOptions) -> BuildInputs:
    """Gather the inputs, and say which of the user's settings will have no effect."""
    inputs = BuildInputs(project, options)
    warn_of_ignored_version(project, inputs.tree.source)
    if inputs.plan.toolchain.is_pinned:
        warn_of_ignored_variables()
    if options.remote_storage and not inputs.plan.toolchain.ccache:
        log.warning("Warning: %s has no effect, as this machine has no ccache.", REMOTE_CACHE)
    return inputs


@explained_os_errors()
def build_wheel(inputs: BuildInputs, out: Path, *, container: bool = False) -> Path:
    """The audited wheel in `out`. One that is already there, made from the same inputs, is left as it is."""
    (out := out.absolute()).mkdir(parents=True, exist_ok=True)
    # It names the wheel that these inputs gave, once that has passed its audit.
    receipt = inputs.store.cache.folder("receipts") / inputs.fingerprint
    # A container build is asked for in order to see it happen. A machine's own compiler reads files that we do not.
    has_receipt = inputs.plan.toolchain.is_pinned and not container
    for name, sha256 in _checksums(receipt).items() & _checksums(out / "SHA256SUMS").items():
        if has_receipt and (out / name).is_file() and sha256_file(out / name) == sha256:
            log.info("%s is up to date.", name)
            return out / name

    from build_tools.making.wheel.gate import gated_wheel  # A build with nothing to do does not wait for its libraries.

    with gated_wheel(inputs, container=container) as built, inputs.timings.phase("deliver"):
        wheel, sha256 = deliver(built, out, inputs.store.cache)
        if has_receipt:
            _write_checksums(receipt, {wheel.name: sha256})
    log.debug("Phases: %s", inputs.timings)
    log.info("sha256: %s", sha256)
    return wheel


def current_wheel(project: Project, folder: Path, processor: str) -> Path:
    """An up-to-date build of the project in `folder`, for a verb to test."""
    from build_tools.audit.declared import record_of

    # Options leave no mark in a wheel's name, so a default build would replace one that was built with others.
    wheels = filter(zipfile.is_zipfile, folder.glob(f"{read_tree(project).stem}-*_{processor}.whl"))
    defaults = next((BuildOptions.of_record(record_of(wheel)) for wheel in wheels), None)
    options = BuildOptions.resolve(project, processor=processor, defaults=defaults)
    return build_wheel(start_build(project, options), folder)


def deliver(file: Path, out: Path, cache: Cache) -> tuple[Path, str]:
    """Move a finished file into `out`, and list it in the SHA256SUMS there."""
    target, sha256 = out / file.name, sha256_file(file)
    with FileLock(cache.outputs / "deliver.lock"):
        for abandoned in out.glob(f".{file.name}.*.part"):
            abandoned.unlink()
        listed = _checksums(out / "SHA256SUMS")
        if target.exists() and listed.get(target.name) != sha256:
            log.info("Replacing %s, which was built from other sources or with other options.", target)
        move(file, target)
        kept = {name: digest for name, digest in listed.items() if (out / name).is_file()} | {target.name: sha256}
        _write_checksums(out / "SHA256SUMS", kept)
    return target, sha256


def _checksums(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return {name: sha256 for sha256, name in re.findall(r"(?m)^([0-9a-f]{64}) [ *]([^/\0\n]+)$", text)}


def _write_checksums(path: Path, checksums: dict[str, str]) -> None:
    write_text(path, "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(checksums.items())))
