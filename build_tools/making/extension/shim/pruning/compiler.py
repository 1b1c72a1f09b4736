"""What ccache takes for the compiler. Asked to preprocess, it prunes; asked to compile, it compiles what it pruned."""

import fcntl
import gc
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from build_tools.making.extension.shim.files import PRUNING_HOST, WAS_PRUNED, Order, shell_status
from build_tools.making.extension.shim.pruning.declarations import UnprunableError
from build_tools.making.extension.shim.pruning.unit import TextOrigin, pruned
from build_tools.making.extension.shim.words import sources

# gcc spends a fifth of its time on collecting garbage, which never changes an object. With this it starts at 2 GiB.
_COLLECT_LATE = "--param=ggc-min-heapsize=1048576"
# nvcc runs its own passes of the preprocessor, and each finds its result waiting.
HOST_SCRIPT = f"""\
for last; do :; done
[ -f "$last.pruned" ] && exec mv "$last.pruned" "$last"
exec "$PINION_HOST" {_COLLECT_LATE} "$@\""""

_ORIGINS = {
    r"torch/torch/include/|environment/.*/pybind11/include/|toolchain/.*intrin\.h$": TextOrigin.LIBRARY,
    r"python/include/": TextOrigin.PYTHON,
    r"toolchain/|cuda/": TextOrigin.SYSTEM,
}
_INCLUDED = re.compile(r'\n# 1 "(.*)" 1')
_PASS = re.compile(r'(?m)^#\$ (.* -E .* -o) ".*(\.o\.[\w.]+\.ii)" *$')
_WORTH_PRUNING = 100  # headers of libraries
_ENCODING = "latin-1"  # which holds any bytes


def main(*asked: str) -> int:
    gc.disable()  # It would go through every declaration again and again, and free none.
    folder = Path(os.environ[Order.VARIABLE])
    order, key = Order.read(folder), folder / "key"
    if not key.exists() and (status := _prepare(order, folder, key)):
        return status
    if "-E" in asked:
        Path(asked[asked.index("-o") + 1] if "-o" in asked else "/dev/stdout").write_bytes(key.read_bytes())
        return 0
    sys.stderr.buffer.write((folder / "warnings").read_bytes())
    sys.stderr.flush()
    return shell_status(_compile_cuda(order, folder, key) if order.is_nvcc else _compile_cxx(order, folder))


def _prepare(order: Order, folder: Path, key: Path) -> int:
    """Prune what each pass of the preprocessor gives. `key` gets all that, and the names of the project's headers."""

    @cache
    def origin_of(path: str) -> TextOrigin:
        inside = os.path.relpath(path, order.root)
        return next((origin for pattern, origin in _ORIGINS.items() if re.match(pattern, inside)), TextOrigin.OWN)

    texts, warnings = dict[Path, str](), dict[bytes, None]()
    for ending, command in _passes(order).items():
        ended = subprocess.run([*command, file := folder / f"unit{ending}"], stderr=subprocess.PIPE)
        if ended.returncode:
            sys.stderr.buffer.write(ended.stderr)
            return shell_status(ended.returncode)
        texts[file], warnings[ended.stderr] = file.read_bytes().decode(_ENCODING), None
    origins = {path: origin_of(path) for text in texts.values() for path in dict.fromkeys(_INCLUDED.findall(text))}
    if sum(origin in (TextOrigin.LIBRARY, TextOrigin.PYTHON) for origin in origins.values()) >= _WORTH_PRUNING:
        with suppress(UnprunableError):
            texts = dict(zip(texts, pruned(list(texts.values()), origin_of, order.is_nvcc), strict=True))
            for file, text in texts.items():
                file.write_bytes(text.encode(_ENCODING))
            warnings[WAS_PRUNED.encode()] = None
    (folder / "warnings").write_bytes(b"".join(warnings))
    headers = (f'# 1 "{path}"\n' for path, origin in origins.items() if origin is TextOrigin.OWN)
    key.write_bytes("".join([*texts.values(), *headers]).encode(_ENCODING))
    return 0 if texts else 1


def _passes(order: Order) -> dict[str, list[str]]:
    """By how the name of its result ends, with the host's first. Each lacks only that name."""
    place = order.words.index("-o")
    if not order.is_nvcc:
        # The compiler, given a preprocessed file, would write no dependencies.
        given = {word[:3] for word in order.words if word in ("-MD", "-MMD") or word.startswith(("-MF", "-MT", "-MQ"))}
        output, lacking = order.words[place + 1], []
        if given & {"-MD", "-MM"}:
            lacking += ["-MF", f"{output.removesuffix('.o')}.d"] * ("-MF" not in given)
            lacking += ["-MQ", output] * given.isdisjoint({"-MT", "-MQ"})
        return {".ii": [order.compiler, *order.words[:place], *order.words[place + 2 :], *lacking, "-E", "-o"]}
    words = [word for word in order.words if not word.startswith("--threads=")]
    plan = subprocess.run([order.compiler, *words, "--dryrun"], capture_output=True).stderr
    passes = sorted(_PASS.findall(os.fsdecode(plan)), key=lambda each: not each[1].endswith(".cpp4.ii"))
    return {ending[2:]: shlex.split(command) for command, ending in passes}


def _compile_cxx(order: Order, folder: Path) -> int:
    words = list(order.words)
    place = words.index(sources(words)[0])
    words[place : place + 1] = ["-x", "c++-cpp-output", str(folder / "unit.ii")]
    return subprocess.call([order.compiler, _COLLECT_LATE, *words])


def _compile_cuda(order: Order, folder: Path, key: Path) -> int:
    """nvcc's temporary files lie beside the object, and their names reach its symbols. So the text names them."""
    temporary = f"{order.root}/tmp/{hashlib.sha256(key.read_bytes()).hexdigest()[:16]}.o"
    words = list(order.words)
    output, words[words.index("-o") + 1] = words[words.index("-o") + 1], temporary
    host, words[words.index("-ccbin") + 1] = words[words.index("-ccbin") + 1], f"{order.root}/{PRUNING_HOST}"
    with Path(f"{temporary}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for file in folder.glob("unit.*"):
            shutil.copyfile(file, f"{temporary}{file.name.removeprefix('unit')}.pruned")
        if (status := subprocess.call([order.compiler, *words], env=os.environ | {"PINION_HOST": host})) == 0:
            shutil.move(temporary, output)
    return status
