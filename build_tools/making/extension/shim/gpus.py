"""Which GPUs a file is compiled for: those asked for, unless its project means it for some GPUs only."""

import re
from collections.abc import Iterable, Sequence

from build_tools.descriptions.target import Architecture
from build_tools.making.extension.shim.files import Gpus

_OPTION = re.compile(r"-(gencode|arch|code)=.*")
# A list that spans this many major versions is all the GPUs that its author knew, and no choice among them.
_GENERAL = 3


def with_gpus(
    words: Sequence[str], gpus: Gpus, keep_own: bool = False, linked: Iterable[str] = ()
) -> tuple[list[str], list[str], str]:
    """The new words, the GPUs that they name, and the change if any. A device link takes those of what is `linked`."""
    options = " ".join(filter(_OPTION.fullmatch, words))
    asked, asked_ptx, known = (_parsed(names) for names in (gpus.machine_code, gpus.ptx, gpus.known))
    named = _parsed(re.findall(r"(?:sm|lto|compute)_(\d+[af]?)", options))
    is_open_ended = r"-arch=\w+_(\d+)\b" if "-code=" not in options else r"-code=\S*compute_(\d+)\b"
    named_ptx = _parsed(re.findall(is_open_ended, options) + re.findall(r",code=\S*compute_(\d+)\b", options))

    def form(gpu: Architecture) -> Architecture:
        """Where the project names 9.0a for 9.0, its kernels need that."""
        return next((each for each in reversed(named) if each.suffix and each.runs_on(gpu)), gpu)

    meant = [gpu for gpu in asked if any(each.runs_on(gpu, as_ptx=each in named_ptx) for each in named)]
    is_a_choice = keep_own or not (gpus.for_every_file or len({each.major for each in named}) >= _GENERAL)
    own = list(map(form, meant)) or [each for each in named if each.plain in known]
    chosen = _parsed(linked) or sorted(set(own if own and is_a_choice else map(form, asked)))

    kept = [word for word in words if not _OPTION.fullmatch(word)]
    codes = [("sm", gpu) for gpu in chosen] + [("compute", gpu) for gpu in map(form, asked_ptx) if gpu in chosen]
    if "-dlink" not in kept and ("lto_" in options or "-dlto" in kept) and {"-c", "-dc"}.intersection(kept):
        kept = [word for word in kept if word != "-dlto"]  # nvcc refuses it beside -gencode.
        codes += [("lto", gpu) for gpu in chosen]
    kept += [f"-gencode=arch=compute_{gpu.code},code={kind}_{gpu.code}" for kind, gpu in codes]
    names, change = list(map(str, chosen)), ""
    if not all(any(each.runs_on(gpu) for each in chosen) for gpu in asked):
        change = f"Kept to the project's choice of GPUs, {' '.join(names)}"
    elif options and chosen != named:
        change = f"Compiled for {' '.join(names)} in place of the project's {' '.join(map(str, named)) or options}"
    return kept, names, change


def _parsed(names: Iterable[str]) -> list[Architecture]:
    return sorted(set(map(Architecture.parse, names)))
