"""Building the wheel that ships: assemble it out of sight, audit it, and only then hand it over."""

import re
from pathlib import Path

from filelock import FileLock

from build_tools.descriptions.project import Project
from build_tools.making.wheel.inputs import BuildInputs, gather_inputs
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.source import warn_of_ignored_version
from build_tools.native.remote_cache import key_suffix
from build_tools.native.toolchain import warn_of_ignored_variables
from build_tools.support import files
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.files import explained_os_errors, sha256_file
from build_tools.support.timing import Timings


def start_build(project: Project, options: BuildOptions) -> BuildInputs:
    """Gather the inputs, and say which of the user's settings will have no effect."""
    inputs = gather_inputs(project, options)
    warn_of_ignored_version(project, inputs.source)
    if inputs.plan.toolchain.is_pinned:
        warn_of_ignored_variables()
    return inputs


@explained_os_errors()
def build_wheel(inputs: BuildInputs, out: Path, *, container: bool = False, timings: Timings | None = None) -> Path:
    """The audited wheel in `out`. One that is already there, made from the same inputs, is left as it is."""
    timings, out, cache = timings or Timings(), out.absolute(), inputs.store.cache
    out.mkdir(parents=True, exist_ok=True)
    # A container build is asked for in order to see it happen. A machine's own compiler reads files that we do not.
    has_receipt = inputs.plan.toolchain.is_pinned and not container
    if has_receipt and (wheel := _fresh_wheel(inputs, out)):
        log.info("%s is up to date.", wheel.name)
        return wheel

    # Imported late: a build with nothing to do should not wait for their libraries.
    from build_tools.making.wheel.assemble import assemble_wheel
    from build_tools.making.wheel.expectation import Expectation
    from build_tools.making.wheel.gate import gate

    expectation = Expectation.of(inputs)
    with cache.scratch() as scratch:
        built = (_build_in_container if container else assemble_wheel)(inputs, scratch, timings)
        log.info("Auditing %s", built.name)
        with timings.phase("audit"):
            gate(built, inputs, expectation)
        with timings.phase("deliver"):
            wheel, sha256 = deliver(built, out, cache)
            if has_receipt:
                files.write_text(_receipt(inputs), _checksum_line(sha256, wheel.name))
    log.debug("Phases: %s", timings)
    log.info("sha256: %s", sha256)
    return wheel


def deliver(file: Path, out: Path, cache: Cache) -> tuple[Path, str]:
    """Move a finished file into `out`, and list it in the SHA256SUMS there."""
    target, sha256 = out / file.name, sha256_file(file)
    with FileLock(cache.outputs / "deliver.lock"):
        for abandoned in out.glob(f".{file.name}.*.part"):
            abandoned.unlink()
        listed = _checksums(out / "SHA256SUMS")
        if target.exists() and listed.get(target.name) != sha256:
            log.info("Replacing %s, which was built from other sources or with other options.", target)
        files.move(file, target)
        kept = {name: digest for name, digest in listed.items() if (out / name).is_file()} | {target.name: sha256}
        files.write_text(out / "SHA256SUMS", "".join(_checksum_line(kept[name], name) for name in sorted(kept)))
    return target, sha256


def _build_in_container(inputs: BuildInputs, folder: Path, timings: Timings) -> Path:
    from build_tools.making.wheel.container import build_in_container

    with timings.phase("container"):
        return build_in_container(inputs, folder)


def _receipt(inputs: BuildInputs) -> Path:
    """Names the wheel that these inputs gave, once it has passed its audit."""
    return inputs.store.cache.folder("receipts") / (inputs.fingerprint + key_suffix(inputs.plan.toolchain))


def _fresh_wheel(inputs: BuildInputs, out: Path) -> Path | None:
    listed = _checksums(out / "SHA256SUMS")
    for name, sha256 in _checksums(_receipt(inputs)).items():
        if listed.get(name) == sha256 and (out / name).is_file() and sha256_file(out / name) == sha256:
            return out / name
    return None


def _checksums(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return {name: sha256 for sha256, name in re.findall(r"(?m)^([0-9a-f]{64}) [ *]([^/\0\n]+)$", text)}


def _checksum_line(sha256: str, name: str) -> str:
    return f"{sha256}  {name}\n"
