"""A checkout with the real build tools, pins and compilers, and sources that compile in a moment."""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile

from checkout import ROOT

from build_tools.descriptions.project import Project
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions

CPU_ONLY = ("--nccl", "none", "--cuda-archs", "none")
BUILD_VARIABLES = (
    *("ENGINE_TOOLCHAIN", "ENGINE_NCCL", "ENGINE_OFFLINE", "TORCH_CUDA_ARCH_LIST"),
    *("ENGINE_ARCH", "ENGINE_CUDA", "ENGINE_DEBUG_BUILD", "ENGINE_PREBUILT", "SETUPTOOLS_SCM_PRETEND_VERSION"),
    *("SOURCE_DATE_EPOCH", "MAX_JOBS", "CXX", "CXXFLAGS"),
)

_COPIED = (
    *("LICENSE", "NOTICE", ".gitattributes", ".gitignore"),
    *("noxfile.py", "pyproject.toml", "setup.py", "versions.json"),
)
EXPORT = 'extern "C" __attribute__((visibility("default")))'
_SOURCES = {
    "README.md": "# Tiny\n",
    "engine/__init__.py": "",
    "engine/cli.py": "def main():\n    print('tiny')\n",
    "csrc/answer.h": "constexpr int kAnswer = 42;\n",
    "csrc/cpu/answer.cpp": f'#include "answer.h"\n{EXPORT} int answer() {{ return kAnswer; }}\n',
    "csrc/cpu/where.cpp": f"{EXPORT} const char* where() {{ return __FILE__; }}\n",
    "csrc/cuda/fill.cu": (
        '#include <torch/headeronly/util/Exception.h>\n#include "answer.h"\n'
        "namespace { __global__ void fill(int* out) { out[threadIdx.x] = kAnswer; } }\n"
        f"{EXPORT} void launch(int* out) {{ STD_TORCH_CHECK(out != nullptr); fill<<<1, 32>>>(out); }}\n"
    ),
    # Nothing in this one has external linkage, as in a file that only registers operators.
    "csrc/cuda/hidden.cu": (
        "namespace { __global__ void clear(int* out) { *out = 0; }\n"
        "[[gnu::used]] void launch(int* out) { clear<<<1, 1>>>(out); } }\n"
    ),
}


class TinyProject:
    def __init__(self, root):
        self.root = root
        self.timings = None

    @classmethod
    def create(cls, root):
        project = cls(root)
        for name, text in _SOURCES.items():
            project.write(name, text)
        for name in _COPIED:
            shutil.copy(ROOT / name, root / name)
        for name in (".ci", "build_tools", "locks"):
            shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        project.git("init", "--quiet", "--template=")
        project.commit()
        project.git("repack", "-dq")  # Few files, since each test gets a copy.
        return project

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return TinyProject(root)

    def clone(self, root, *options):
        self.git("clone", "--quiet", *options, self.root.as_uri(), root)
        return TinyProject(root)

    def load(self):
        return Project.load(self.root)

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def git(self, *arguments, **variables):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
        variables = {**os.environ, **variables, "GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", *settings, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.root, env=variables, text=True).strip()

    def commit(self, **variables):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "Change", **variables)

    def inputs(self, nccl="none", architectures="none", **options):
        project = self.load()
        return start_build(project, BuildOptions.resolve(project, nccl, architectures, **options))

    def build(self, nccl="none", architectures="none", out=None, **options):
        """Build in this process."""
        inputs = self.inputs(nccl, architectures, **options)
        self.timings = inputs.timings
        return build_wheel(inputs, out or self.root / "dist")

    def start(self, *arguments, python=sys.executable, prefix=(), **variables):
        """Start a verb of this checkout's own copy of the tools."""
        command = [*map(str, prefix), str(python), "-m", "build_tools", *map(str, arguments)]
        variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.root, env=variables, text=True, start_new_session=True, **pipes)

    def run(self, *arguments, status=0, **keywords):
        return finish(self.start(*arguments, **keywords), status)


def finish(process, status=0):
    stdout, stderr = process.communicate()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def member(wheel, suffix):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(suffix))
        return archive.read(name)


def record(wheel):
    return json.loads(member(wheel, "engine/lib/build_record.json"))


def names(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def call(wheel, function="answer"):
    """Load the wheel's library as the engine does, after torch, and call it."""
    import torch  # noqa: F401 - provides libtorch_cpu.so

    library = wheel.parent.parent.with_name(f"{hashlib.sha256(wheel.read_bytes()).hexdigest()}.so")
    if not library.exists():  # Writing over a loaded library would crash pytest.
        library.write_bytes(member(wheel, "libpinion_cpu.so"))
    return getattr(ctypes.CDLL(str(library)), function)()


def short_of_memory(script, when):
    """A script for gcc's -wrapper: the compiler proper is killed, as by the kernel, if that shell command succeeds."""
    script.write_text(f'case "$*" in *" -E "*) ;; *) {when} && kill -KILL $$ ;; esac\nexec "$@"\n')
    return script
