"""Stands in for gcc, g++ and nvcc while a project builds. It runs as a script, and so imports nothing of ours.

A compiler sees every path as relative to its own folder, so that the build's place reaches neither its output nor
ccache's keys. nvcc gets the architectures that the user asked for, in place of the project's.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

SETTINGS, JOURNAL = "shim.json", "journal.jsonl"

_WORKING_FOLDER = "/proc/self/cwd"
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|cu)")
_SEARCH_PATH = re.compile(r"(,--?rpath[,=]|,-R,?)([^,]+)")
_REPLACED = re.compile(r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code|-t|--threads)(=.*)?|-t\d+")


def relative(words: Sequence[str], places: dict[str, str]) -> list[str]:
    """A search path into the build's own folders would lead nowhere on a user's machine, so it is left out."""
    folders = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    # Only where a path starts, since setuptools puts a source's whole path inside that of its object.
    pattern = re.compile(rf"""((?:^|[=,:"' ])(?:-[A-Za-z]+)?)({folders})""")

    def without_ours(match: re.Match[str]) -> str:
        others = ":".join(path for path in match[2].split(":") if not re.match(folders, path))
        return others and match[1] + others

    kept = (_SEARCH_PATH.sub(without_ours, word) if word.startswith("-Wl,") else word for word in words)
    return [pattern.sub(lambda match: match[1] + places[match[2]], word) for word in kept if word != "-Wl"]


def with_architectures(words: Sequence[str], machine_code: Sequence[str], ptx: Sequence[str]) -> list[str]:
    """Codes are as in sm_90. Where the project names 90a for 90, its kernels need that."""
    kept, named, rest = [], "", iter(words)
    for word in rest:
        if match := _REPLACED.fullmatch(word):
            named += f" {match[2] or (next(rest, '') if match[1] else '')}"
        else:
            kept.append(word)
    for kind, codes in (("sm", machine_code), ("compute", ptx)):
        forms = (next((code + suffix for suffix in "af" if f"_{code}{suffix}" in named), code) for code in codes)
        kept += [f"-gencode=arch=compute_{form},code={kind}_{form}" for form in forms]
    return kept


def _nvcc_words(words: Sequence[str], source: str | None, settings: dict[str, Any], root: str) -> Iterator[str]:
    rest = iter(with_architectures(words, settings["machine_code"], settings["ptx"]))
    for word in rest:
        if match := re.fullmatch(r"(-ccbin|--compiler-bindir)(=.*)?", word):
            _ = match[2] or next(rest, "")
        else:
            yield word
    yield from ("-ccbin", f"{root}/{settings['programs']['g++']}", *settings["nvcc_flags"])
    yield from (f"-Xcompiler={flag}" for flag in settings["host_flags"])
    yield f"--threads={settings['threads']}"
    if source:
        # As for our own kernels, in native/plan.py.
        yield from ("--objdir-as-tempdir", *(f"-X{tool}=--orig_src_path_name={source}" for tool in ("cudafe", "cicc")))
        yield f"--frandom-seed={source}"


def main(workspace: str, name: str, *words: str) -> int:
    settings = json.loads(Path(workspace, SETTINGS).read_bytes())
    root = os.path.relpath(workspace)
    given = relative(words, {workspace: root} | {real: f"{root}/{link}" for real, link in settings["links"].items()})
    source = next(filter(_SOURCE.fullmatch, given), None)
    compiles, output = source and "-c" in given, ""
    if compiles and name == "nvcc" and "-o" in given[:-1]:
        # nvcc's temporary files lie beside the object, and their names reach its symbols.
        output = given[place := given.index("-o") + 1]
        given[place] = f"{root}/tmp/{hashlib.sha256(output.replace(workspace, '').encode()).hexdigest()[:16]}.o"
    variables = os.environ | settings["variables"] | {"PWD": _WORKING_FOLDER, "TMPDIR": f"{root}/tmp"}
    command, check = [f"{root}/{settings['programs'][name]}"], settings["identity"]
    if name != "nvcc":
        links = "-o" in given and "-c" not in given
        command += [*([f"-L{root}/runtime", *settings["link_flags"]] if links else []), *given, *settings["host_flags"]]
    elif source or "-o" in given:
        command += _nvcc_words(given, source, settings, root)
        # ccache sees only one of nvcc's preprocessor passes.
        own = hashlib.sha256(Path(source).read_bytes()).hexdigest() if source and Path(source).is_file() else ""
        check += settings["headers"] + own
    else:
        command += given
    if compiles and settings["ccache"]:
        command.insert(0, settings["ccache"])
    status = subprocess.run(command, env=variables | {"CCACHE_COMPILERCHECK": f"string:{check}"}).returncode
    if output and status == 0:
        shutil.move(given[place], output)
    if source:
        entry = {"program": name, "source": os.path.relpath(source, workspace), "status": status, "words": given}
        with Path(workspace, JOURNAL).open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
