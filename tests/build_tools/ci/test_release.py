"""Publishing, with the real twine and an index on loopback."""

import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkout import ROOT, pinned_program
from fake_sigstore import PIPELINE, FakeSigstore
from sample_wheels import RECORD_MEMBER, build_record
from signing import write_key

from build_tools.__main__ import main
from build_tools.support.git import git

COMMIT = git(ROOT, "rev-parse", "HEAD").strip()
WHEEL = "pinion_engine-1.2.3-py3-none-any.whl"
METADATA = "Metadata-Version: 2.1\nName: pinion-engine\nVersion: 1.2.3\nDescription-Content-Type: text/plain\n\nText.\n"


@pytest.fixture(autouse=True)
def uploads(_outside_any_build, monkeypatch):
    bodies = []

    class Index(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        monkeypatch.setenv("TWINE_REPOSITORY_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("TWINE_PASSWORD", "token")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield bodies
        server.shutdown()


@pytest.fixture
def folders(tmp_path):
    first, second = tmp_path / "wheel", tmp_path / "second-wheel"
    first.mkdir()
    with zipfile.ZipFile(first / WHEEL, "w") as wheel:
        wheel.writestr("pinion_engine-1.2.3.dist-info/METADATA", METADATA)
        wheel.writestr(RECORD_MEMBER, json.dumps(build_record(version="1.2.3", commit=COMMIT)))
    shutil.copytree(first, second)
    write_key(tmp_path / "stranger.pem")
    for folder in (first, second):
        write_key(tmp_path / f"{folder.name}.pem")
        attest(folder)
    return first, second


def attest(folder, key=None, agent=None):
    with pytest.MonkeyPatch.context() as patch:
        if agent:
            patch.setenv("BUILDKITE", "true")
            patch.setenv("BUILDKITE_AGENT_ID", agent)
        key = folder.with_name(f"{key or folder.name.removeprefix('arm-')}.pem")
        assert main(["attest", *map(str, folder.glob("*.whl")), "--key", str(key)]) == 0


def rebuild_differently(folder):
    with zipfile.ZipFile(next(folder.glob("*.whl")), "a") as wheel:
        wheel.writestr("more", "")
    attest(folder)


def add_a_legacy_signature(folder):
    bundle = folder / f"{WHEEL}.sigstore.json"
    bundle.write_text(json.dumps(json.loads(bundle.read_text()) | {"base64Signature": ""}))


def publish(folders, *options, tag="v1.2.3"):
    keys = [f"--key={folders[0].with_name(name)}.pub" for name in ("wheel", "second-wheel")]
    return main(["publish", *map(str, folders), "--tag", tag, *keys, *options])


def test_the_bytes_that_two_agents_built_are_uploaded(folders, uploads):
    assert publish(folders) == 0
    (body,) = uploads
    assert (folders[0] / WHEEL).read_bytes() in body


def test_a_check_uploads_nothing(folders, uploads):
    assert (publish(folders, "--check"), uploads) == (0, [])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rebuild_differently, "different wheels"),
        (lambda folder: (folder / WHEEL).write_bytes((folder / WHEEL).read_bytes() + b"\0"), "not what was signed"),
        (lambda folder: (folder / WHEEL).rename(folder / WHEEL.replace("any", "linux_x86_64")), "is missing"),
        (lambda folder: shutil.copytree(folder.with_name("wheel"), folder, dirs_exist_ok=True), "built both wheels"),
        (lambda folder: [attest(each, agent="a") for each in (folder, folder.with_name("wheel"))], "built both wheels"),
        (lambda folder: attest(folder, key="wheel", agent="another"), "signed for both builders"),
        (lambda folder: attest(folder, key="stranger"), "was not signed by"),
        (lambda folder: (folder / f"{WHEEL}.sigstore.json").unlink(), "is missing"),
        (lambda folder: shutil.copy(folder / WHEEL, folder / f"other{WHEEL}"), "holds 2 wheels"),
        (lambda folder: (folder / WHEEL).write_text("cut off"), "is damaged"),
        (add_a_legacy_signature, "unknown key 'base64Signature'"),
        (shutil.rmtree, "holds 0 wheels"),
    ],
)
def test_anything_else_is_refused(folders, uploads, capsys, spoil, message):
    spoil(folders[1])
    assert publish(folders) != 0
    assert uploads == []
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("origin", [{"commit": "c" * 40}, {"commit": COMMIT, "dirty": True}])
def test_wheels_that_only_have_the_tags_name_are_refused(folders, uploads, capsys, origin):
    with zipfile.ZipFile(folders[0] / WHEEL, "w") as wheel:
        wheel.writestr(RECORD_MEMBER, json.dumps(build_record(version="1.2.3", **origin)))
    shutil.copy(folders[0] / WHEEL, folders[1])
    for folder in folders:
        attest(folder)
    assert (publish(folders), uploads) == (1, [])
    assert f"was not built from {COMMIT}" in capsys.readouterr().err


def test_with_no_signer_named_only_the_pipelines_own_jobs_count(folders, uploads, capsys, monkeypatch):
    words = ["publish", *map(str, folders), "--tag", "v1.2.3"]
    assert main(words) == 2
    for name, value in {"": "true", "_ORGANIZATION_SLUG": "acme", "_PIPELINE_SLUG": "pinion"}.items():
        monkeypatch.setenv(f"BUILDKITE{name}", value)
    assert (main(words), uploads) == (1, [])
    assert "not by https://buildkite.com/acme/pinion" in capsys.readouterr().err


@pytest.mark.slow
def test_two_jobs_sign_a_release_without_a_key_through_the_real_cosign(folders, tmp_path, capsys, monkeypatch):
    def sign(folder, agent, job):
        monkeypatch.setenv("BUILDKITE_AGENT_ID", agent)
        monkeypatch.setenv("BUILDKITE_JOB_ID", job)
        assert main(["attest", str(folder / WHEEL)]) == 0

    def refusal(*words):
        assert main([*map(str, words)]) == 1
        return capsys.readouterr().err

    pinned_program("cosign")
    check, verify = ["publish", *map(str, folders), "--tag", "v1.2.3", "--check"], ["verify", folders[1] / WHEEL]
    with FakeSigstore(COMMIT) as sigstore:
        for name, value in sigstore.variables(tmp_path).items():
            monkeypatch.setenv(name, value)
        sign(folders[0], "one", "first")
        sign(folders[1], "two", "first")
        assert f"{PIPELINE}/builds/1#first signed for both" in refusal(*check)
        sign(folders[1], "two", "long" * 30)
        assert main(check) == 0
        assert "no matching CertificateIdentity" in refusal(*verify, "--identity", f"{PIPELINE}-other")
        assert "signed without a key" in refusal(*verify, "--key", tmp_path / "wheel.pub")
        monkeypatch.chdir(tmp_path)
        assert "may be a pull request's" in refusal(*verify, "--identity", PIPELINE)
        assert main([*map(str, verify), "--identity", PIPELINE, "--commit", COMMIT]) == 0
        sigstore.commit = "d" * 40
        sign(folders[1], "two", "of-a-pull-request")
        assert f"its job ran on {sigstore.commit}" in refusal(*verify, "--identity", PIPELINE)


def test_a_wheel_of_another_version_than_the_tag_is_refused(folders, uploads, capsys):
    assert (publish(folders, tag="v1.2.4"), uploads) == (1, [])
    assert "not the version of the tag" in capsys.readouterr().err


@pytest.mark.parametrize("tag", ["1.2.3", ""])
def test_a_mistyped_tag_is_not_blamed_on_the_wheel(folders, capsys, tag):
    with pytest.raises(SystemExit, match="2"):
        publish(folders, tag=tag)
    assert "is not a release tag" in capsys.readouterr().err


def test_both_processors_wheels_are_published_or_neither(folders, uploads):
    arm = [shutil.copytree(folder, folder.with_name(f"arm-{folder.name}")) for folder in folders]
    wheels = [(folder / WHEEL).rename(folder / WHEEL.replace("any", "manylinux_2_28_aarch64")) for folder in arm]
    right = wheels[1].read_bytes()
    attest(arm[0])
    rebuild_differently(arm[1])
    assert (publish([*folders, *arm]), publish([*folders, arm[0]]), uploads) == (1, 2, [])
    wheels[1].write_bytes(right)
    attest(arm[1])
    assert publish([*folders, *arm]) == 0
    assert [b"_aarch64.whl" in body for body in uploads] == [False, True]
