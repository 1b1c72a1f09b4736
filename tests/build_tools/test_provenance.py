"""attest and verify. Sigstore's own services are never asked."""

import base64
import hashlib
import json
import socket
import subprocess

import pytest
from checkout import pinned_program
from cryptography.hazmat.primitives.asymmetric import ec
from prerequisites import without_network
from sample_wheels import RECORD_MEMBER, build_record, make_wheel
from signing import write_key

from build_tools.__main__ import main
from build_tools.shipping.history import is_accepted
from build_tools.shipping.provenance.keys import read_private_key, sign
from build_tools.support.git import git

COMMIT = "c" * 40


@pytest.fixture
def wheel(tmp_path):
    record = build_record(commit=COMMIT, processor="aarch64", native_inputs={"csrc/a.cpp": "12ab"})
    return make_wheel(tmp_path, {RECORD_MEMBER: json.dumps(record).encode()}, "linux_aarch64")


@pytest.fixture
def bundle(wheel):
    return wheel.with_name(f"{wheel.name}.sigstore.json")


@pytest.fixture
def keys(tmp_path):
    return write_key(tmp_path / "key.pem")


def run(verb, wheel, key):
    return main([verb, str(wheel), "--key", str(key)])


def statement_in(bundle):
    return json.loads(base64.b64decode(json.loads(bundle.read_text())["dsseEnvelope"]["payload"]))


def test_a_key_signs_the_commit_options_inputs_and_builder_with_no_network(wheel, bundle, keys, monkeypatch, capsys):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(subprocess, "Popen")
    job = {"": "true", "_AGENT_ID": "one", "_REPO": "https://me:secret@example.invalid/a.git"}
    for name, value in job.items():
        monkeypatch.setenv(f"BUILDKITE{name}", value)
    assert run("attest", wheel, keys[0]) == run("verify", wheel, keys[1]) == run("verify", wheel, keys[0]) == 0
    assert "builder  urn:buildkite:agent:one\n" in capsys.readouterr().out
    statement = statement_in(bundle)
    assert statement["subject"][0]["digest"] == {"sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
    definition = statement["predicate"]["buildDefinition"]
    assert definition["externalParameters"]["options"]["arch"] == "aarch64"
    assert definition["externalParameters"]["repository"] == "https://example.invalid/a.git"
    inputs = {each["name"]: each["digest"] for each in definition["resolvedDependencies"]}
    assert inputs == {"source": {"gitCommit": COMMIT}, "csrc/a.cpp": {"pinionFingerprint": "12ab"}}


def test_cosign_accepts_the_bundle_and_only_for_that_wheel_and_key(wheel, bundle, keys, tmp_path):
    run("attest", wheel, keys[0])
    command = [*without_network(), pinned_program("cosign"), "verify-blob-attestation", "--bundle", bundle]
    command += ["--type=slsaprovenance1", "--insecure-ignore-tlog"]
    cases = [(keys[1], wheel), (keys[1], keys[1]), (write_key(tmp_path / "other.pem")[1], wheel)]
    statuses = [subprocess.run([*command, "--key", *case], env={"HOME": str(tmp_path)}).returncode for case in cases]
    assert statuses == [0, 1, 1]


def test_a_changed_wheel_statement_or_signer_fails(wheel, bundle, keys, tmp_path, capsys):
    def refused(message, key=keys[1]):
        return run("verify", wheel, key) == 1 and message in capsys.readouterr().err

    assert refused("is missing")
    run("attest", wheel, keys[0])
    assert refused("was not signed by", write_key(tmp_path / "other.pem")[1])
    assert main(["verify", str(wheel), "--identity", "https://ci.example.invalid/a/b"]) == 1
    assert "was signed with a key" in capsys.readouterr().err
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    assert refused("is not what was signed")
    document, statement = json.loads(bundle.read_text()), statement_in(bundle)
    statement["subject"][0]["digest"]["sha256"] = hashlib.sha256(wheel.read_bytes()).hexdigest()
    document["dsseEnvelope"]["payload"] = base64.b64encode(json.dumps(statement).encode()).decode()
    bundle.write_text(json.dumps(document))
    assert refused("was not signed by")
    for text in ("", "[]", "{}", "[" * 100_000, json.dumps(document | {"dsseEnvelope": None})):
        bundle.write_text(text)
        assert refused("not a Sigstore bundle")


@pytest.mark.parametrize("claim", [{"commit": "d" * 40}, {"dirty": True}])
def test_a_trusted_signer_cannot_name_another_source_than_the_wheels_record(wheel, bundle, keys, capsys, claim):
    run("attest", wheel, keys[0])
    statement = statement_in(bundle)
    statement["predicate"]["buildDefinition"]["externalParameters"] |= claim
    bundle.write_text(sign(json.dumps(statement).encode(), read_private_key(keys[0])))
    assert run("verify", wheel, keys[1]) == 1
    assert "names another source than its build record" in capsys.readouterr().err


def test_a_key_may_be_encrypted_or_saved_on_windows(wheel, tmp_path, monkeypatch, capsys):
    private, public = write_key(tmp_path / "key.pem", password=b"word")
    for path in (private, public):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert run("attest", wheel, private) == 2
    assert "Set ENGINE_SIGNING_PASSWORD" in capsys.readouterr().err
    monkeypatch.setenv("ENGINE_SIGNING_PASSWORD", "word")
    assert run("attest", wheel, private) == run("verify", wheel, public) == 0


def test_what_cannot_sign_is_refused_by_name(wheel, bundle, keys, tmp_path, capsys):
    (tmp_path / "text").write_text("no key")
    cases = {keys[1]: "is a public key", tmp_path / "absent": "cannot be read", tmp_path / "text": "is not a key"}
    for key, message in (cases | {write_key(tmp_path / "big.pem", ec.SECP384R1)[0]: "not a P-256 key"}).items():
        assert (run("attest", wheel, key), message in capsys.readouterr().err) == (2, True)
    assert (main(["attest", str(wheel)]), bundle.exists()) == (2, False)


def test_only_the_named_commit_passes(wheel, keys, capsys):
    run("attest", wheel, keys[0])
    words = ["verify", str(wheel), "--key", str(keys[1]), "--commit"]
    assert [main([*words, commit]) for commit in (COMMIT.upper(), "d" * 40)] == [0, 1]
    with pytest.raises(SystemExit, match="2"):
        main([*words, COMMIT[:10]])
    assert "not a whole commit hash" in capsys.readouterr().err


def test_a_clone_trusts_its_default_branch_and_tags_and_nothing_that_it_only_fetched(tmp_path):
    def commit(folder):
        git(folder, "-c", "user.name=A", "-c", "user.email=a@example.invalid", "commit", "--allow-empty", "-m", "Edit")
        return git(folder, "rev-parse", "HEAD").strip()

    origin, clone = tmp_path / "origin", tmp_path / "clone"
    git(tmp_path, "init", "--initial-branch=trunk", origin)
    old, head = commit(origin), commit(origin)
    git(origin, "switch", "--create", "main")
    released = commit(origin)
    git(origin, "tag", "v1")
    proposed = commit(origin)
    git(origin, "switch", "trunk")
    git(tmp_path, "clone", origin, clone)
    git(clone, "merge", proposed)
    assert [is_accepted(clone, each) for each in (old, head, released, proposed, COMMIT)] == [True] * 3 + [False] * 2
    assert not is_accepted(tmp_path, head)


def test_an_index_refuses_the_attestation_of_an_earlier_build(wheel, keys, tmp_path, capsys):
    run("attest", wheel, keys[0])
    make_wheel(tmp_path, {}, "linux_aarch64")
    assert main(["index", str(tmp_path / "index"), str(wheel)]) == 2
    assert "that of an earlier build" in capsys.readouterr().err
