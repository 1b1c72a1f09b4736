"""What is signed: an in-toto statement whose predicate is SLSA provenance."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit, urlunsplit

from msgspec import Struct

from build_tools.audit.declared import record_of
from build_tools.descriptions.record import Record
from build_tools.support import buildkite
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file
from build_tools.support.typed import parse_json

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
# SLSA's own way to say which format the parameters have.
BUILD_TYPE = "urn:pinion:build-type:wheel:1"


@dataclass(frozen=True)
class Attestation:
    signer: str  # a key or a Buildkite job. It is proved, where the builder and the job are only that signer's word.
    commit: str | None  # whose code built the wheel: the job's, or with a key the statement's
    dirty: bool
    sha256: str
    builder: str
    job: str | None


# As much of a statement as is checked.
class _Digest(Struct):
    sha256: str


class _Subject(Struct):
    name: str
    digest: _Digest


class _Parameters(Struct):
    commit: str | None
    dirty: bool


class _Definition(Struct, rename="camel"):
    build_type: Literal["urn:pinion:build-type:wheel:1"]
    external_parameters: _Parameters


class _Builder(Struct):
    id: str


class _Run(Struct):
    builder: _Builder
    metadata: dict[str, str] = {}


class _Predicate(Struct, rename="camel"):
    build_definition: _Definition
    run_details: _Run


class _Statement(Struct, rename={"type": "_type", "predicate_type": "predicateType"}):
    type: Literal["https://in-toto.io/Statement/v1"]
    predicate_type: Literal["https://slsa.dev/provenance/v1"]
    subject: list[_Subject]
    predicate: _Predicate


def make_statement(wheel: Path, builder: str) -> bytes:
    run: dict[str, Any] = {"builder": {"id": builder}}
    definition = _definition(record_of(wheel))
    if buildkite.is_job():
        job = f"{os.environ.get('BUILDKITE_BUILD_URL', '')}#{os.environ.get('BUILDKITE_JOB_ID', '')}"
        run["metadata"] = {"invocationId": job}
        definition["externalParameters"]["repository"] = _without_credentials(os.environ.get("BUILDKITE_REPO", ""))
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": wheel.name, "digest": {"sha256": sha256_file(wheel)}}],
        "predicateType": PREDICATE_TYPE,
        "predicate": {"buildDefinition": definition, "runDetails": run},
    }
    return json.dumps(statement, sort_keys=True).encode()


def check_statement(payload: bytes, wheel: Path, signer: str) -> Attestation:
    """What a statement says, provided that it speaks of this wheel. The signature is checked apart."""
    statement = parse_json(payload, _Statement, f"the attestation of {wheel}", "Check it with the tools that made it.")
    claimed, run = statement.predicate.build_definition.external_parameters, statement.predicate.run_details
    subjects = {subject.name: subject.digest.sha256 for subject in statement.subject}
    job = run.metadata.get("invocationId")
    found = Attestation(signer, claimed.commit, claimed.dirty, sha256_file(wheel), run.builder.id, job)
    if subjects.get(wheel.name) != found.sha256:
        signed = "".join(f"\n  {sha256}  {name}" for name, sha256 in subjects.items())
        raise ToolError(
            f"{wheel} (sha256 {found.sha256}) is not what was signed:{signed}\nDo not install it. Get it again."
        )
    source = record_of(wheel).source
    if (found.commit, found.dirty) != (source.commit, source.dirty):
        raise ToolError(f"the attestation of {wheel} names another source than its build record. Do not install it.")
    return found


def _definition(record: Record) -> dict[str, Any]:
    source = {"commit": record.commit, "dirty": record.dirty, "version": record.version}
    tools = {"tool": record.tool, "toolchain": record.toolchain, "pins": record.pins}
    return {
        "buildType": BUILD_TYPE,
        "externalParameters": source | {"options": record.options},
        "internalParameters": tools | {"sourceDateEpoch": record.source_date_epoch},
        "resolvedDependencies": [{"name": name, "digest": digest} for name, digest in record.inputs.items()],
    }


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))
