"""What is signed: an in-toto statement whose predicate is SLSA provenance."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from build_tools.audit.declared import record_of
from build_tools.descriptions.record import BuildRecord
from build_tools.support import buildkite
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
# SLSA's own way to say which format the parameters have.
BUILD_TYPE = "urn:pinion:build-type:wheel:1"


@dataclass(frozen=True)
class Provenance:
    sha256: str
    commit: str | None
    dirty: bool
    builder: str
    job: str | None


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


def check_statement(payload: bytes, wheel: Path) -> Provenance:
    """What a statement says, provided that it speaks of this wheel. The signature is checked apart."""
    try:
        statement = json.loads(payload)
        if (statement["_type"], statement["predicateType"]) != (STATEMENT_TYPE, PREDICATE_TYPE):
            raise ValueError(f"it is {statement['predicateType']}")
        definition, run = statement["predicate"]["buildDefinition"], statement["predicate"]["runDetails"]
        if definition["buildType"] != BUILD_TYPE:
            raise ValueError(f"its build type is {definition['buildType']}")
        subjects = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
        parameters, job = definition["externalParameters"], run.get("metadata", {}).get("invocationId")
        found = Provenance(
            sha256_file(wheel), parameters["commit"], parameters["dirty"], str(run["builder"]["id"]), job
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ToolError(
            f"the attestation of {wheel} is no provenance that these tools know ({error}). Use those that made it."
        ) from None
    if subjects.get(wheel.name) != found.sha256:
        signed = "".join(f"\n  {sha256}  {name}" for name, sha256 in subjects.items())
        raise ToolError(
            f"{wheel} (sha256 {found.sha256}) is not what was signed:{signed}\nDo not install it. Get it again."
        )
    source = record_of(wheel).source
    if (found.commit, found.dirty) != (source.commit, source.dirty):
        raise ToolError(f"the attestation of {wheel} names another source than its build record. Do not install it.")
    return found


def _definition(record: BuildRecord) -> dict[str, Any]:
    source, target = record.source, record.target
    inputs: dict[str, dict[str, str | None]] = {
        "source": {"gitCommit": source.commit},
        **{name: {"pinionFingerprint": value} for name, value in record.native_inputs.items()},
        "torch's headers": {"sha256": record.torch_headers_sha256},
        **({record.nccl.file: {"sha256": record.nccl.sha256}} if record.nccl else {}),
    }
    options = {
        "arch": target.processor,
        "cuda": target.cuda,
        "cudaArchs": [str(architecture) for architecture in target.architectures],
        "nccl": record.nccl_mode,
        "debug": record.debug,
    }
    return {
        "buildType": BUILD_TYPE,
        "externalParameters": {
            "commit": source.commit,
            "dirty": source.dirty,
            "version": source.version,
            "options": options,
        },
        "internalParameters": {"toolchain": record.toolchain, "pins": record.pins, "sourceDateEpoch": source.timestamp},
        "resolvedDependencies": [
            {"name": name, "digest": digest} for name, digest in inputs.items() if all(digest.values())
        ],
    }


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))
