"""Whether a wheel has the GPU code that was asked for, and which of the project's CUDA files it goes without."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from build_tools.audit import elf
from build_tools.audit.report import Report, some
from build_tools.descriptions.extension import Choices
from build_tools.descriptions.target import Architecture
from build_tools.making.extension.native_text import included_names, native_texts
from build_tools.making.extension.outcomes import Amendments, BuildAgainError, CurableError, Option, StoppedShortError
from build_tools.making.extension.shim.files import SOURCE, Compilation
from build_tools.support.errors import ToolError
from build_tools.support.files import walk

_NOT_ITS_OWN = re.compile(r"(?i)tests?|examples?|samples?|benchmarks?|docs?|third.?party|3rd.?party|external|vendor")


def kernel_files(project: Path) -> list[Path]:
    """The CUDA files that are meant for its wheel."""
    files = (path for path in walk(project) if path.suffix == ".cu" and path.is_file())
    return [path for path in files if not any(map(_NOT_ITS_OWN.fullmatch, path.relative_to(project).parts[:-1]))]


def carried_as_text(kernels: Iterable[Path], members: Iterable[bytes]) -> set[Path]:
    """Those that a library holds as source, to compile as it runs."""
    libraries = [each for each in members if each.startswith(elf.MAGIC) and b"__global__" in each]

    def is_carried(path: Path) -> bool:
        lines = [line.strip() for line in path.read_bytes().split(b"\n")]
        telling = [max(lines, key=len), *(line for line in lines if b"__global__" in line)]
        return any(all(line in each for line in telling) for each in libraries)

    return set(filter(is_carried, kernels))


def require_gpu_code(
    report: Report, choices: Choices, needs_nvcc: bool, compiled: Sequence[Compilation], amendments: Amendments
) -> None:
    made = {gpu for each in compiled if each.is_compiled for gpu in each.gpus}
    held = report.embedded_architectures
    if not made and not held and not needs_nvcc:
        return
    if not held:
        what = "the wheel holds no GPU code" if made else "it compiled none of its CUDA files"
        raise StoppedShortError(f"the project dropped its CUDA code: {what}, though it was told that CUDA is here.")
    for member, code in held.items():
        if not made.issuperset(code.machine_code) and _lacking(choices.architectures, code.machine_code):
            raise ToolError(
                f"{member} holds GPU code for {code}, which is not what was asked for. The project may ship it built, "
                "or link a library that is. Ask for those architectures with --cuda-archs."
            )
    lacking = _lacking(choices.architectures, [gpu for code in held.values() for gpu in code.machine_code])
    lacking += _lacking(choices.ptx, [gpu for code in held.values() for gpu in code.ptx])
    if lacking and not amendments.every_gpu:
        raise BuildAgainError(Amendments(every_gpu=True))
    if lacking:
        message = (
            f"the wheel has no code for {' '.join(dict.fromkeys(lacking))}, for which the project does not compile."
        )
        possible = [gpu + "+PTX" * (gpu in choices.ptx) for gpu in choices.architectures if gpu not in lacking]
        raise CurableError(message, Option("cuda-archs", " ".join(possible or sorted(made))))


def left_out(kernels: Iterable[Path], source: Path, root: Path, compiled: Sequence[Compilation]) -> list[str]:
    """A note on those in `source` that reached no compiler: not as they are, as a copy, or by an #include."""
    texts = native_texts(source)
    done = [each for each in compiled if each.is_compiled]
    digests, own = {each.sha256 for each in done}, {f"{SOURCE}/{path}": path for path in texts}
    generated = [root / each.source for each in done if each.source not in own]
    used = {own[each.source] for each in done if each.source in own}
    names = included_names(texts | {path: path.read_bytes() for path in generated if path.is_file()})
    names |= {path.name for path in generated}
    names |= {
        name for each in done for word in each.words if "=" in word for name in re.findall(r"[\w.-]+\.cu\b", word)
    }
    unused = [
        str(path)
        for path in (each.relative_to(source) for each in kernels)
        if path not in used and path.name not in names and hashlib.sha256(texts[path]).hexdigest() not in digests
    ]
    # A file that was generated and is gone may have included any.
    is_certain = all(path.is_file() for path in generated if path.suffix == ".cu")
    return [f"Note: the project chose not to compile {some(unused)}."] if unused and is_certain else []


def _lacking(asked: Iterable[str], held: Iterable[str]) -> list[str]:
    codes = list(map(Architecture.parse, held))
    return [name for name in asked if not any(code.runs_on(Architecture.parse(name)) for code in codes)]
