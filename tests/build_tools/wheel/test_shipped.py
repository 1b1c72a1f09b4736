"""Real wheels, from the build to an index, to a checkout, and back to their commit."""

import functools
import subprocess
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from signing import write_key
from tiny_project import member

from build_tools.__main__ import main
from build_tools.making.wheel.prebuilt import find_prebuilt
from build_tools.support.errors import ToolError, UsageError


@pytest.mark.slow
def test_develop_takes_the_wheel_of_its_native_inputs_from_an_index(project, tmp_path):
    index, (private, public) = tmp_path / "index", write_key(tmp_path / "key.pem")
    wanted = [project.build(processor=name, out=tmp_path / "out") for name in ("x86_64", "aarch64")]
    project.edit("csrc/answer.h", "42", "43")
    project.commit(GIT_COMMITTER_DATE="2099-01-01T00:00:00Z")
    assert main(["attest", *map(str, wanted), "--key", str(private)]) == 0
    assert main(["index", str(index), *map(str, wanted), str(project.build())]) == 0
    for wheel in wanted:
        assert main(["verify", str(index / "simple/pinion-engine" / wheel.name), "--key", str(public)]) == 0

    project.edit("csrc/answer.h", "43", "44")
    with pytest.raises(ToolError, match=r"(?s)none of the 2 newest.*csrc/answer\.h: changed"):
        find_prebuilt(project.load(), index)
    with pytest.raises(UsageError, match="has no wheel"):
        find_prebuilt(project.load(), tmp_path)

    project.edit("csrc/answer.h", "44", "42")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=index)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/simple/"
        result = project.run("develop", "--prebuilt", url, ENGINE_COMPILE_CACHE=tmp_path / "none", no_proxy="127.0.0.1")
        server.shutdown()
    assert not (tmp_path / "none/libraries").exists()
    assert (project.root / "engine/lib/libpinion_cpu.so").read_bytes() == member(wanted[0], "libpinion_cpu.so")
    assert subprocess.check_output([Path(result.stdout.strip()).with_name("engine")], cwd=tmp_path) == b"tiny\n"


@pytest.mark.slow
def test_a_rebuild_exposes_a_signed_wheel_that_its_commit_does_not_give(project, tmp_path):
    wheel, (private, public) = project.build(processor="aarch64"), write_key(tmp_path / "key.pem")
    project.run("attest", wheel, "--key", private)
    assert "rebuilt  the same bytes" in project.run("verify", wheel, "--key", public, "--rebuild").stdout
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("engine/extra.py", "")
    project.run("attest", wheel, "--key", private)
    project.run("verify", wheel, "--key", public)
    assert "engine/extra.py" in project.run("verify", wheel, "--key", public, "--rebuild", status=1).stderr
