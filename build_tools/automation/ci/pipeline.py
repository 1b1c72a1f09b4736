"""Turns chosen steps into the pipeline that `buildkite-agent pipeline upload` takes.

It is made from the step table and the model list alone. No branch name, title or file name goes into it.
"""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from build_tools.automation.ci.table import ARTIFACTS, TABLE, Step
from build_tools.support.errors import UsageError

MAX_STEPS = 500

# Buildkite gives -1 to a job whose agent vanished. With a signal reason, the job was cancelled or timed out instead.
_RETRY_LOST_AGENT = {"automatic": [{"exit_status": -1, "signal_reason": "none", "limit": 2}]}


def render(steps: Sequence[Step], conditions: Collection[str], *, attest: bool = False) -> str:
    """Return the pipeline as JSON, which is also YAML. With `attest`, each step signs the wheels that it leaves."""
    entries: list[dict[str, Any]] = []
    for step in steps:
        earlier = [entry["key"] for entry in entries]
        depends_on = earlier if step.when == "main" else step.inputs
        if step.approval:
            gate = f"approve-{step.key}"
            # By default a build that waits at a block shows as passed.
            entries.append({"block": step.approval, "key": gate, "depends_on": earlier, "blocked_state": "running"})
            depends_on = [*depends_on, gate]
        entries.append(_command_step(step, depends_on, {"buildkite", "container", *conditions}, attest))
    if len(entries) > MAX_STEPS:
        raise UsageError(f"{len(entries)} steps were chosen, and Buildkite takes {MAX_STEPS}. List fewer models.")
    # The agent reads it as YAML, where the pair of escapes that JSON has for an emoji is an error.
    return _escape(json.dumps({"steps": entries}, indent=2, ensure_ascii=False))


def _command_step(step: Step, depends_on: Sequence[str], conditions: Collection[str], attest: bool) -> dict[str, Any]:
    commands = [f"buildkite-agent artifact download '{ARTIFACTS / key}/*' . --step {key}" for key in step.inputs]
    commands.append(step.command(conditions))
    artifacts = ["reports/**/*"]
    if step.output:
        # An agent that has a checkout already fetches one commit and no tag, and a wheel's version comes from tags.
        commands[:0] = ["git fetch --quiet --force --tags origin", f"mkdir -p {step.output}"]
        if attest:  # in the job that built them, whose agent the attestation names
            commands.append(f"find {step.output} -name '*.whl' -exec .ci/nox -s attest -- {{}} +")
        artifacts.append(f"{step.output}/*")
    entry = {
        "label": step.label,
        "key": step.key,
        "depends_on": depends_on,
        "commands": commands,
        "env": step.env,
        "secrets": step.secrets,
        "agents": {"queue": step.agents.name},
        "timeout_in_minutes": step.minutes,
        "artifact_paths": artifacts,
        "retry": step.retry and _RETRY_LOST_AGENT,
    }
    # What a build of main writes to is shared by all such builds.
    is_alone = step.when == "main"
    if is_alone or step.agents.concurrency:
        entry |= {
            "concurrency_group": f"main/{step.key}" if is_alone else f"queue/{step.agents.name}",
            "concurrency": 1 if is_alone else step.agents.concurrency,
            # Otherwise every job waits for an older build's, even while that build is still making its wheel.
            "concurrency_method": "eager",
        }
    return {name: value for name, value in entry.items() if value}


def _escape(document: str) -> str:
    """Leave every variable to the job's shell. The upload would expand `$X` itself, and turns `$$` into `$`."""
    if re.search(r"\\\$", document):
        raise UsageError(f"{TABLE}: Buildkite's upload cannot pass on `\\$`. Put the `$` in single quotes instead.")
    return document.replace("$", "$$")
