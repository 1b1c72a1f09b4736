"""What earlier releases stored still opens. The files in stored/ are the records of real builds with their tools."""

import base64
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from checkout import ROOT, pinned_program
from fake_sigstore import PIPELINE, FakeSigstore
from mutations import mutated_settings, outcomes
from release_index import write_wheel
from signing import write_key

from build_tools.__main__ import main
from build_tools.audit.declared import record_of
from build_tools.descriptions.record import Record
from build_tools.making.wheel import sbom
from build_tools.support.errors import UsageError

RECORDS = sorted(Path(__file__).with_name("stored").glob("*.json"))
each_record = pytest.mark.parametrize("stored", RECORDS, ids=lambda path: path.stem)


def wheel_with(stored, folder, version="1"):
    place = f"p-{version}.dist-info" if "extension" in stored.name else "p/lib"
    return write_wheel(folder, "p", version, {f"{place}/{stored.stem.partition('-')[0]}.json": stored.read_text()})


def holds(whole, part):
    return all(holds(whole[key], value) for key, value in part.items()) if isinstance(part, dict) else whole == part


@each_record
def test_a_record_opens_whole_and_keeps_its_keys(stored, tmp_path):
    record, document = record_of(wheel_with(stored, tmp_path)), json.loads(stored.read_text())
    del document["format_version"]
    assert holds(json.loads(record.to_json()), document)
    assert Record.parse(record.to_json().encode(), "it") == record
    assert (record.reproducible, record.tool, record.pins["torch"][:4]) == (True, "", "2.13")


@each_record
def test_a_damaged_record_opens_or_is_refused(stored):
    def attempt(chance):
        record = Record.parse(json.dumps(mutated_settings(json.loads(stored.read_text()), chance)).encode(), "it")
        return bool(record.target and record.options and record.inputs)

    assert True in outcomes(range(60), attempt, UsageError)


@each_record
def test_either_kind_of_wheel_is_attested_and_indexed_with_its_record(stored, tmp_path):
    wheel, (private, public) = wheel_with(stored, tmp_path), write_key(tmp_path / "key.pem")
    for words in (["attest", wheel, "--key", private], ["index", tmp_path, wheel]):
        assert main([*map(str, words)]) == 0
    served = tmp_path / "simple/p" / wheel.name
    assert main(["verify", str(served), "--key", str(public)]) == 0
    assert Path(f"{served}.record.json").read_text() == stored.read_text()
    statement = base64.b64decode(json.loads(Path(f"{served}.sigstore.json").read_text())["dsseEnvelope"]["payload"])
    document = json.loads(stored.read_text())
    assert (document.get("torch_headers_sha256") or document["torch"][0]["sha256"]).encode() in statement


@pytest.mark.parametrize("names", [["p"], ["auditwheel", "pinion-build"]])
def test_an_index_serves_our_sbom_and_prunes_it_with_its_wheel(names, tmp_path):
    for version in "12":
        with zipfile.ZipFile(wheel := wheel_with(RECORDS[-1], tmp_path, version), "a") as archive:
            for name in names:
                archive.writestr(f"p-{version}.dist-info/sboms/{name}.cdx.json", name)
        assert main(["index", str(tmp_path), str(wheel), "--max-age=0"]) == 0
    served = {path.name: path.read_text() for path in tmp_path.glob("simple/p/*.cdx.json")}
    assert served == {f"{wheel.name}.cdx.json": names[-1]}


@pytest.mark.slow
def test_an_extension_that_a_job_signs_is_trusted_by_that_jobs_commit(tmp_path, monkeypatch):
    pinned_program("cosign")
    wheel = str(wheel_with(RECORDS[-1], tmp_path))
    with FakeSigstore("c" * 40) as sigstore:
        for name, value in (
            sigstore.variables(tmp_path) | {"BUILDKITE_AGENT_ID": "a", "BUILDKITE_JOB_ID": "j"}
        ).items():
            monkeypatch.setenv(name, value)
        assert main(["attest", wheel]) == 0
        assert [main(["verify", wheel, "--identity", PIPELINE, "--commit", digit * 40]) for digit in "cd"] == [0, 1]


def test_an_extensions_sbom_names_its_torch_and_its_tools():
    extension = Record.parse(RECORDS[-1].read_bytes(), "it").extension
    document = json.loads(sbom.render(Record.of_extension(extension, "1.0", 0, "1.2.3"), "p"))
    parts, tools = document["components"], document["metadata"]["tools"]["components"]
    versions = {each["name"]: each["version"] for each in parts + tools}
    assert holds(versions, {"torch": "2.13.0+cpu", "pinion-build": "1.2.3", "gcc": "14.4.0"})


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the whole checkout")
def test_the_second_releases_index_and_attestation_are_taken_over(tmp_path):
    archive = subprocess.check_output(["git", "archive", "47dd41e", "build_tools", "locks"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    private, public = write_key(tmp_path / "key.pem")
    old, signed = (wheel_with(RECORDS[0], tmp_path, version) for version in "12")
    tied = write_wheel(tmp_path, "q", "1+torch2.13.0.cu13", {}, requires=["torch==2.13.0"])
    ranged = write_wheel(tmp_path, "r", "1", {}, requires=["torch>=2.14"])
    root = tmp_path / "site"
    for words in (["attest", signed, "--key", private], ["index", root, old, signed, tied, ranged]):
        subprocess.run([sys.executable, "-m", "build_tools", *words], cwd=tmp_path, check=True)
    before = {path: path.read_bytes() for path in root.rglob("*.whl*")}
    (entry,) = json.loads((root / "simple/q/index.json").read_text())["files"]
    assert main(["index", str(root)]) == 0
    assert {path: path.read_bytes() for path in root.rglob("*.whl*")} == before
    assert main(["verify", str(root / "simple/p" / signed.name), "--key", str(public)]) == 0
    channel = root / "torch2.13.0.cu13/simple"
    assert sorted(path.parent.name for path in channel.glob("*/index.html")) == ["p", "q"]
    assert json.loads((channel / "q/index.json").read_text())["files"][0]["upload-time"] == entry["upload-time"]
    assert tied.name not in (root / "simple/q/index.html").read_text()
