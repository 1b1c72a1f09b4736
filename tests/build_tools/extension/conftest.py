import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import PROJECT, ROOT
from tiny_project import TinyProject, finish

from build_tools.audit.declared import record_of

SETUP = """\
import os
from setuptools import Extension, setup

source = os.path.abspath("answer.cpp")
tens = os.environ.get("TENS", "4")
setup(
    name="Tiny-Op",
    version="1.0",
    packages=["tiny_op"],
    install_requires=["torch"],
    ext_modules=[Extension("tiny_op._C", [source], define_macros=[("TENS", tens)], extra_compile_args=["-g"])],
)
"""
ANSWER = """\
#include <Python.h>
#include <iostream>
#include <sstream>
// With a new gcc, each of these lines needs something that an old libstdc++ lacks.
extern "C" int answer() {
  std::ostringstream digits;
  try { std::rethrow_exception(std::make_exception_ptr(TENS)); } catch (int tens) { digits << tens << "0"; }
  std::cerr << digits.str() << std::endl;
  return std::stoi(digits.str().replace(1, 1, "2"));
}
extern "C" const char* where() { return __FILE__ " " __DATE__; }
"""


class Extension(TinyProject):
    """Someone else's project, which compiles in a moment."""

    def verb(self, *arguments, prefix=(), **variables):
        """Start a verb in the folder above the project."""
        command = [*prefix, sys.executable, "-m", "build_tools", *map(str, arguments)]
        variables = {"PYTHONPATH": ROOT, "ENGINE_COMPILE_CACHE": self.root.parent / "outputs"} | variables
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.root.parent, env=variables, text=True, **pipes)

    def start_build(self, *options, spec=None, architectures="none", **variables):
        settings = ["--cuda-archs", architectures] + ["--torch", PROJECT.pins["torch"]] * ("--torch" not in options)
        return self.verb("build_extension", spec or self.root, *settings, *options, **variables)

    def build(self, *options, **settings):
        return Path(finish(self.start_build(*options, **settings)).stdout.strip())

    def failure(self, *options, status=1, **settings):
        return finish(self.start_build(*options, **settings), status).stderr

    def follow(self, advice):
        """Run the command that a failure printed."""
        words = shlex.split(advice.partition("Run this next:\n")[2].splitlines()[0])
        return Path(finish(self.verb(*words[words.index("build_extension") :])).stdout.strip())

    def changes(self, wheel):
        return "\n".join(record_of(wheel).extension.changes)


@pytest.fixture
def extension(tmp_path):
    project = Extension(tmp_path / "a plàce" / "tiny")
    project.write("setup.py", SETUP)
    project.write("answer.cpp", ANSWER)
    project.write("tiny_op/__init__.py", "")
    return project
