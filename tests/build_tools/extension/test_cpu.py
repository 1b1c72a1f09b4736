"""Other projects' extensions, built for torch's CPU build."""

import ctypes
import json
import re
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch
from checkout import PROJECT
from prerequisites import in_namespace
from process_checks import all_gone, descendants
from tiny_project import finish, member, names, short_of_memory

from build_tools.audit.declared import record_of
from build_tools.making.extension import offline
from build_tools.making.extension.log_file import claimed_log
from build_tools.making.extension.variables import check_variables, from_pairs
from build_tools.support.errors import UsageError

TORCH = PROJECT.pins["torch"]
STALLS = """
import time
class Stalls(build_ext):
    def run(self):
        super().run()
        time.sleep(600)
"""
# Lists of modules, each with a file whose compiler the script KILL may kill.
LARGE = {
    "required": "[Extension('tiny_op._large', ['large.cpp'], extra_compile_args=['-wrapper', 'KILL'])]",
    "optional": "[Extension('tiny_op._large', ['large.cpp'], extra_compile_args=['-wrapper', 'KILL'], optional=True)]",
    "after a silent trial": (
        "[Extension('tiny_op._large', ['large.cpp'])] "
        "* (not os.system('mkdir -p CMakeFiles; cd CMakeFiles; g++ -wrapper KILL -c ../large.cpp 2>/dev/null'))"
    ),
}
# For gcc's -wrapper. With more than one job, it kills the shim that it descends from, and then gives up.
KILLS_THE_SHIM = """[ "$MAX_JOBS" = 1 ] && exec "$@"
process=$$
until grep -q 'shim[.]run' /proc/$process/cmdline; do
    process=$(sed -n 's/^PPid:\\s*//p' /proc/$process/status) || exit
done
kill -KILL $process
exit 1
"""
# Places in ccache's files of counters.
DIRECT_HITS, OTHER_HITS = 22, 8

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="the indexes here may lack torch's CPU build")


def built(process):
    return Path(finish(process).stdout.strip())


def answer(wheel):
    (library := wheel.with_suffix(f".{wheel.stat().st_mtime_ns}.so")).write_bytes(member(wheel, ".so"))
    return ctypes.CDLL(str(library)).answer()


def test_a_folder_gives_a_wheel_that_says_what_it_is(extension):
    wheel = built(extension.start_build())
    assert wheel.name.startswith(f"tiny_op-1.0+torch{TORCH}.cpu-cp3")
    assert "-manylinux_2_28_" in wheel.name
    assert f"Requires-Dist: torch>={TORCH.rpartition('.')[0]}\n" in member(wheel, "METADATA").decode()
    assert (answer(wheel), record_of(wheel).extension.torch_version) == (42, f"{TORCH}+cpu")
    assert sorted(path.name for path in extension.root.iterdir()) == ["answer.cpp", "setup.py", "tiny_op"]


@pytest.mark.slow
def test_two_folders_and_compile_caches_give_one_wheel_that_is_then_kept(extension, tmp_path):
    other = type(extension)(extension.copy(tmp_path / "elsewhere/project").root)
    for name in ("build/lib/tiny_op/stale.py", "wheels/SHA256SUMS", "wheels/tiny_op-1+torch2.cpu-a-b-c.whl"):
        other.write(name, "")
    strays = {"CXXFLAGS": "-DTENS=9", "TENS": "9", "TZ": "NPT-5:45", "TMPDIR": other.root.parent}
    first, second = map(built, [extension.start_build(), other.start_build(**strays)])
    assert first.read_bytes() == second.read_bytes()
    assert not any("stale" in name for name in names(first))
    assert "Building" not in finish(extension.start_build()).stderr


def test_a_failure_shows_the_first_error_its_cause_and_the_log(extension):
    extension.write("answer.cpp", '#include "left_out.h"\n')
    said = finish(extension.start_build(), status=1).stderr
    assert "answer.cpp:1:10: fatal error: left_out.h" in said
    assert "git+URL@TAG" in said
    assert "left_out.h" in Path(said.partition("The full log is ")[2].strip()).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--torch", "1.0.99"], "have no torch 1.0.99"),
        (["--torch", "new"], "not a version"),
        (["--python", "/usr/bin/python3"], "Write it as 3.12"),
        (["--env", "NAME"], "not NAME=VALUE"),
        (["-C", "cmake.define.A=1"], "would ignore -C cmake.define.A"),
        (["--requires", "torch<2"], "builds only with torch<2"),
    ],
)
def test_bad_options_are_refused(extension, options, message):
    assert message in finish(extension.start_build(*options), status=2).stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["A=1", "A=2"], "gives A two values"),
        (["CFLAGS=-march=native", "CFLAGS=-O3"], "-march=native would tie"),
        (["HF_TOKEN=made-up"], "would record that secret"),
        (["TORCH_CUDA_ARCH_LIST=8.0"], "come from --cuda-archs"),
        (["NVCC_APPEND_FLAGS=-arch=sm_80"], "come from --cuda-archs"),
        (["CXX=clang++"], "the pinned ones"),
        (["LDFLAGS='open"], "cannot be split"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        check_variables(from_pairs(each.split("=", 1) for each in given), has_cuda=True)


def test_a_name_that_is_also_a_folder_is_not_taken_from_an_index(extension):
    assert "Write ./tiny or tiny==VERSION" in finish(extension.start_build(spec="tiny"), status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sdist", "index", "git", "folder"])
def test_each_kind_of_source_builds_and_is_reproduced_from_its_record(extension, kind, monkeypatch):
    sdist = extension.root.with_name("links") / "tiny_op-1.0.tar.gz"
    sdist.parent.mkdir()
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(extension.root, "tiny_op-1.0")
    repository = type(extension)(extension.root.parent)
    repository.write(".gitignore", "/outputs/\n/dist/\n")
    repository.git("init", "--quiet")
    repository.commit()
    repository.git("tag", "v1")
    if kind == "index":
        monkeypatch.setenv("PIP_FIND_LINKS", sdist.parent.as_uri(), prepend=" ")
    url = f"git+{repository.root.as_uri()}@v1#subdirectory=tiny"
    spec = {"sdist": sdist, "index": "tiny-op<2", "git": url, "folder": "./tiny"}[kind]
    wheel = built(extension.start_build("--env", "TENS=7", spec=spec))
    assert answer(wheel) == 72
    repository.git("tag", "--annotate", "v2", "--message", "Later")
    source = ["--source", spec] if kind in ("sdist", "folder") else []
    assert finish(extension.verb("reproduce", wheel, *source)).stdout.startswith("reproduced")
    if kind == "folder":
        assert "--source" in finish(extension.verb("reproduce", wheel), status=2).stderr
        extension.write("answer.cpp", "")
        assert "was built from the source" in finish(extension.verb("reproduce", wheel, *source), status=2).stderr


@pytest.mark.slow
def test_requirements_are_named_when_missing_and_recorded_when_given_or_asked_for(extension):
    extension.edit("setup.py", "import os\n", "import os, six\n")
    said = extension.failure("-C--build-option=--build-number=7")
    assert "--requires six" in said
    extension.edit("setup.py", '    version="1.0",', '    version="1.0",\n    setup_requires=["iniconfig"],')
    wheel = extension.follow(said)
    assert {"six", "iniconfig"} <= {
        file["name"] for file in json.loads(member(wheel, "extension_record.json"))["requirements"]
    }
    assert ".cpu-7-cp3" in wheel.name


@pytest.mark.parametrize("has_unshare", [True, False])
def test_a_command_reaches_no_server_with_or_without_unshare(has_unshare):
    launch = "import runpy, sys; script = runpy.run_path(sys.argv[1]); "
    launch += "" if has_unshare else "script['main'].__globals__['_UNSHARE'] = ('false',); "
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"import socket; socket.socketpair(); socket.create_connection({server.getsockname()})"
        command = [sys.executable, "-c", launch + "script['main'](sys.argv[2:])", offline.__file__]
        said = subprocess.run([*command, sys.executable, "-c", reach], capture_output=True, text=True).stderr
    assert "in create_connection" in said
    assert "Network is unreachable" in said


@pytest.mark.slow
def test_a_project_that_would_download_is_told_its_switch_with_the_right_value(extension):
    extension.write("options.py", "import os\ndef read(name): return os.environ.get(f'TINY_{name}')\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"if read('FORCE_BUILD') != 'TRUE': socket.create_connection({server.getsockname()})"
        extension.edit("setup.py", "import os\n", f"import os, socket\nfrom options import read\n{reach}\n")
        said = extension.failure("--env", "TINY_FORCE_BUILD=1")
    assert "has no network" in said
    assert answer(extension.follow(said)) == 42


def test_builds_at_one_time_have_logs_of_their_own(tmp_path):
    with claimed_log(tmp_path) as first, claimed_log(tmp_path) as second:
        first.write_text("kept")
    with claimed_log(tmp_path) as later:
        assert [first.name, second.name, later.name] == [f"build_extension{n}.log" for n in ("", ".2", "")]
    assert list(tmp_path.iterdir()) == [first]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("terminate", 130), ("kill", -9)])
def test_a_killed_build_keeps_its_finished_compilations_and_nothing_else(extension, how, status, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    extension.write("second.cpp", "int second;\n")
    extension.edit("setup.py", "[source]", '[source, "second.cpp"]')
    extension.edit(
        "setup.py",
        "setup(\n",
        "from setuptools.command.build_ext import build_ext\n" + STALLS + "setup(cmdclass={'build_ext': Stalls},\n",
    )
    process = extension.start_build(TMPDIR=temporary)
    assert any("second.cpp" in line for line in process.stderr)
    children = descendants(process.pid)
    getattr(process, how)()
    finish(process, status)
    while not all_gone(children):
        time.sleep(0.1)
    assert not list(temporary.iterdir())
    extension.edit("setup.py", "time.sleep(600)", "pass")
    assert answer(built(extension.start_build())) == 42
    statistics = (path.read_text().split() for path in (extension.root.parent / "outputs/ccache").rglob("stats"))
    assert sum(int(counters[DIRECT_HITS]) + int(counters[OTHER_HITS]) for counters in statistics) == 2


@pytest.mark.slow
@pytest.mark.parametrize("large", LARGE.values(), ids=LARGE)
def test_a_build_that_runs_out_of_memory_goes_on_with_fewer_jobs_and_leaves_nothing_out(extension, large, tmp_path):
    script = short_of_memory(tmp_path / "kill.sh", f'[ "$MAX_JOBS" -gt "$(cat {tmp_path}/fit)" ]')
    extension.write("large.cpp", "int large;\n")
    extension.edit("setup.py", "ext_modules=[", f"ext_modules={large.replace('KILL', f'sh,{script}')} + [")
    (tmp_path / "fit").write_text("0")
    assert re.search(r"even with one job.*\nIt was working on large.cpp.\nThe full log", extension.failure(MAX_JOBS=1))
    (tmp_path / "fit").write_text("2")
    result = finish(extension.start_build(MAX_JOBS=5))
    assert result.stderr.count("Starting again") == result.stderr.count("with MAX_JOBS=2") == 1
    wheel = Path(result.stdout.strip())
    assert any(name.startswith("tiny_op/_large.") for name in names(wheel))
    easy = extension.build("--out=easy", MAX_JOBS=1, ENGINE_COMPILE_CACHE=tmp_path / "empty")
    assert easy.read_bytes() == wheel.read_bytes()


@pytest.mark.slow
def test_a_module_is_not_left_out_when_the_shim_itself_is_killed(extension, tmp_path):
    (script := tmp_path / "kill.sh").write_text(KILLS_THE_SHIM)
    extension.write("large.cpp", "int large;\n")
    modules = LARGE["optional"].replace("KILL", f"sh,{script}")
    extension.edit("setup.py", "ext_modules=[", f"ext_modules={modules} + [")
    result = finish(extension.start_build(MAX_JOBS=2))
    assert "Starting again, with MAX_JOBS=1" in result.stderr
    assert any(name.startswith("tiny_op/_large.") for name in names(Path(result.stdout.strip())))


@pytest.mark.slow
def test_a_project_that_writes_its_folder_into_the_wheel_is_refused(extension):
    extension.edit("setup.py", "setup(\n", "open('tiny_op/__init__.py', 'w').write(repr(source))\nsetup(\n")
    assert "its build folder into tiny_op/__init__.py" in finish(extension.start_build(), status=1).stderr


@pytest.mark.slow
def test_a_disk_that_fills_during_the_build_gives_one_line_with_its_folder_and_a_cure(extension, tmp_path):
    (small := tmp_path / "small").mkdir()
    extension.write("answer.cpp", "char large[40 << 20] = {1};\n")
    prefix = [*in_namespace("--mount"), "sh", "-c", 'mount -t tmpfs -o size=30m none "$0" && "$@"', small]
    error = extension.failure(prefix=prefix, TMPDIR=small).partition("error: ")[2].splitlines()[0]
    assert error.startswith(f"{small}: No space left on device")
    assert "TMPDIR" in error
