"""The pipeline that the project's own table gives."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest
import yaml
from checkout import ROOT

from build_tools.__main__ import main, parse
from build_tools.automation.ci.pipeline import render
from build_tools.automation.dist_tests.models import Model, listed_models
from build_tools.support.errors import UsageError

BOOTSTRAP = ROOT / ".buildkite" / "pipeline.yml"
ESCAPES = {"\\\\": "\\\\", "\\$": "$", "$$": "$"}
OCCASIONS = {"ordinary": {}, "nightly": {"BUILDKITE_SOURCE": "schedule"}, "release": {"BUILDKITE_TAG": "v1.2.3"}}
OCCASIONS["main"] = {"BUILDKITE": "true", "BUILDKITE_BRANCH": "main", "BUILDKITE_PULL_REQUEST": "false"}


def interpolate(value):
    """What the upload makes of a pipeline, by the grammar of buildkite/interpolate. Any variable is expanded."""
    if isinstance(value, str):
        return re.sub(r"\\\\|\\\$|\$\$|\$\{?\w+\}?", lambda match: ESCAPES.get(match[0], "<expanded>"), value)
    if isinstance(value, dict):
        return {interpolate(key): interpolate(item) for key, item in value.items()}
    return [interpolate(item) for item in value] if isinstance(value, list) else value


def uploaded(text):
    return {step["key"]: step for step in interpolate(yaml.safe_load(text))["steps"]}


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(occasion, **variables):
        with monkeypatch.context() as patch:
            for name, value in {**OCCASIONS[occasion], **variables}.items():
                patch.setenv(name, value)
            assert main(["ci", "--all", "--dry-run"]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_on_agent(table_of, repository, tmp_path):
    """Run a step's command as an agent does that has built the repository before, and return its artifacts."""
    agent = repository.clone(tmp_path / "agent")

    def run(command):
        commit = repository.git("rev-parse", "HEAD")
        agent.git("fetch", "--quiet", "--prune", "--", "origin", commit)
        agent.git("checkout", "--quiet", "--force", commit)
        step = uploaded(render(table_of(f"[steps.a]\nminutes = 1\nrun = '{command}'").steps, [], attest=True))["a"]
        script = "\n".join(step["commands"])
        subprocess.run(["bash", "-e", "-c", script], cwd=agent.path)
        return {path.name: path.read_text() for pattern in step["artifact_paths"] for path in agent.path.glob(pattern)}

    return run


def test_every_pipeline_passes_buildkites_schema(generate, tmp_path):
    for occasion in OCCASIONS:
        (tmp_path / f"{occasion}.json").write_text(generate(occasion))
    (tmp_path / "control.json").write_text(generate("ordinary").replace('"timeout_in_minutes"', '"timeout"'))
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.buildkite", "--output-format=json"]
    files = [BOOTSTRAP, *ROOT.glob("examples/*/.buildkite/*"), *tmp_path.iterdir()]
    report = json.loads(subprocess.run([*check, *files], capture_output=True).stdout)
    assert report["parse_errors"] == []
    assert {error["filename"] for error in report["errors"]} == {str(tmp_path / "control.json")}


@pytest.mark.parametrize("occasion", OCCASIONS)
def test_a_step_waits_for_and_downloads_exactly_the_artifacts_that_it_reads(generate, occasion):
    earlier = {}
    for step in interpolate(json.loads(generate(occasion)))["steps"]:
        assert step["key"] not in (*earlier, "bootstrap")
        assert set(step.get("depends_on", [])) <= set(earlier)
        script = "\n".join(step.get("commands", []))
        for key in set(re.findall(r"dist/ci/([\w-]+)", script)) - {step["key"]}:
            assert key in step["depends_on"]
            assert f"artifact download 'dist/ci/{key}/*' . --step {key}\n" in script
            assert f"dist/ci/{key}/*" in earlier[key]["artifact_paths"]
        earlier[step["key"]] = step


def test_one_wheel_a_processor_is_built_through_cibuildwheel_and_every_later_step_uses_one(generate):
    steps = list(uploaded(generate("nightly")).values())
    builds = [step for step in steps if "build_wheel" in str(step["commands"])]
    assert ["--arch aarch64" in str(step["commands"]) for step in builds] == [False, True]
    assert all("--container" in str(step["commands"]) for step in builds)
    later = steps[steps.index(builds[-1]) + 1 :]
    assert all(re.search(r"dist/ci/(arm-)?wheel/\*\.whl", step["commands"][-1]) for step in later)


def test_each_model_has_a_step_that_requires_its_real_weights_if_they_can_fit(generate):
    steps = [step for step in uploaded(generate("ordinary")).values() if "dist_tests" in str(step["commands"])]
    queues = {model.id: "pinion-gpu" if model.large else "pinion-cpu" for model in listed_models()}
    assert {step["env"]["TEST_DIST_MODEL"]: step["agents"]["queue"] for step in steps} == queues
    excused = [step for step in steps if not step["commands"][-1].endswith(" --require-weights")]
    assert [step["env"]["TEST_DIST_MODEL"] for step in excused] == [
        "deepseek-ai/DeepSeek-V4.1-Flash",
        "openai/gpt-oss-20b",
    ]
    assert all(step["secrets"] == ["HF_TOKEN"] for step in steps)


def test_steps_are_bounded_keep_their_reports_and_are_retried_only_for_a_lost_agent(generate):
    for step in uploaded(generate("nightly")).values():
        assert step["timeout_in_minutes"] > 0
        assert "reports/**/*" in step["artifact_paths"]
        only_builds_or_reads = re.fullmatch(r"lint|pins|advisories|(arm-)?wheel|audit(-arm)?|ship", step["key"])
        lost_agent = {"automatic": [{"exit_status": -1, "signal_reason": "none", "limit": 2}]}
        assert step.get("retry") == (only_builds_or_reads and lost_agent)
        assert ("concurrency_group" in step) == (step["agents"]["queue"] == "pinion-gpu")


def test_publishing_waits_for_a_person_who_waits_for_every_other_step(generate):
    steps = uploaded(generate("release"))
    publish, block = steps.pop("publish"), steps.pop("approve-publish")
    assert block["blocked_state"] == "running"
    assert "approve-publish" in publish["depends_on"]
    assert set(block["depends_on"]) == set(steps)
    assert "TWINE" not in str(steps)


@pytest.mark.parametrize("wheel", ["wheel", "arm-wheel"])
def test_each_wheel_of_a_release_is_built_twice_alike_on_different_queues(generate, wheel):
    steps = uploaded(generate("release"))
    first, second = (steps[key] for key in (wheel, f"second-{wheel}"))
    assert first["agents"] != second["agents"]
    assert str(first["commands"]).replace(" --symbols", "") == str(second["commands"]).replace("second-", "")
    assert f"dist/ci/{wheel} dist/ci/second-{wheel} " in steps["publish"]["commands"][-1]
    assert "--release" in str(first["commands"])


@pytest.mark.parametrize(
    ("command", "signed"),
    [("touch {out}/a.whl", "-s attest -- dist/ci/a/a.whl\n"), ("touch {out}/a.whl; false", None), ("ls {out}", None)],
)
def test_a_step_attests_to_its_wheels_only_if_it_passed(run_on_agent, repository, command, signed):
    repository.write(".ci/nox", '#!/bin/sh\necho "$@" > dist/ci/a/called\n')
    (repository.path / ".ci/nox").chmod(0o755)
    repository.commit()
    assert run_on_agent(command).get("called") == signed


@pytest.mark.parametrize("occasion", OCCASIONS)
def test_the_wheels_that_ship_are_attested_in_the_job_that_built_them(generate, occasion):
    signing = {key for key, step in uploaded(generate(occasion)).items() if "-s attest" in str(step.get("commands"))}
    expected = {"main": {"wheel", "arm-wheel"}, "release": {"wheel", "arm-wheel", "second-wheel", "second-arm-wheel"}}
    assert signing == expected.get(occasion, set())


def test_main_is_shipped_for_both_processors_after_every_other_step_and_one_build_at_a_time(generate):
    steps = uploaded(generate("main"))
    ship = steps.pop("ship")
    assert (set(ship["depends_on"]), ship["concurrency"]) == (set(steps), 1)
    assert ship["commands"][-1].endswith("dist/ci/wheel/*.whl dist/ci/arm-wheel/*.whl")


@pytest.mark.parametrize(
    "variables", [{"BUILDKITE_PULL_REQUEST": "7"}, {"BUILDKITE_BRANCH": "other"}, {"BUILDKITE_TAG": "v1.2.3"}]
)
def test_nothing_but_main_is_shipped(generate, variables):
    assert "ship" not in uploaded(generate("main", **variables))


def test_a_rebuilt_nightly_keeps_its_steps(generate):
    rebuild = {"BUILDKITE_SOURCE": "ui", "BUILDKITE_REBUILT_FROM_BUILD_ID": "an id"}
    assert generate("main", **rebuild) == generate("main", BUILDKITE_SOURCE="schedule") != generate("main")
    assert "compat" not in uploaded(generate("main", BUILDKITE_PULL_REQUEST="7", **rebuild))


def test_a_step_that_builds_sees_a_tag_that_is_newer_than_the_agents_checkout(run_on_agent, repository):
    repository.git("tag", "v1.2.3", repository.commit())
    assert run_on_agent("git describe --tags > {out}/version").get("version") == "v1.2.3\n"


def test_variables_are_left_for_the_jobs_shell(generate, table_of):
    assert "<expanded>" not in str(uploaded(generate("release")))
    assert "$" not in BOOTSTRAP.read_text()
    text = 'echo "$HF_TOKEN ${HOME} $$ $(id) \\\\n" $'
    table = table_of(f"[steps.a]\nminutes = 1\nrun = '{text}'\nlabel = '{text}'\nenv.A = '{text}'")
    step = uploaded(render(table.steps, []))["a"]
    assert (step["commands"], step["label"], step["env"]) == ([text], text, {"A": text})


def test_an_emoji_survives_being_read_as_yaml(table_of):
    table = table_of('[steps.a]\nminutes = 1\nrun = "true"\nlabel = "\\U0001F680 Ship"')
    assert uploaded(render(table.steps, []))["a"]["label"] == "\U0001f680 Ship"


def test_a_dollar_that_no_escaping_would_carry_is_refused(table_of):
    with pytest.raises(UsageError, match="single quotes"):
        render(table_of("[steps.a]\nminutes = 1\nrun = 'echo \\$HF_TOKEN'").steps, [])


def test_more_steps_than_one_upload_takes_are_refused(table_of):
    table = table_of("[steps.a]\nminutes = 1\nrun = 'x'\nmodels = 'small'", [Model(f"m{n}") for n in range(501)])
    with pytest.raises(UsageError, match="501 steps"):
        render(table.steps, [])


def test_branch_names_titles_and_tags_never_enter_the_pipeline(generate):
    names = ("BUILDKITE_BRANCH", "BUILDKITE_MESSAGE", "BUILDKITE_TAG", "BUILDKITE_PULL_REQUEST_BASE_BRANCH")
    assert generate("ordinary", **dict.fromkeys(names, 'v1.2.3"\n- command: $(id) $HF_TOKEN')) == generate("ordinary")


def test_every_command_is_a_nox_session_that_takes_those_options(table, tmp_path):
    wheel = tmp_path / "pinion_engine-1.2.3-py3-none-any.whl"
    zipfile.ZipFile(wheel, "w").close()
    commands = [part for step in table.steps for part in step.command(step.options).split(" && ")]
    commands += re.findall(r"\S+ -s ci [^>]*", BOOTSTRAP.read_text())

    verbs = {command.split()[2] for command in commands}
    listing = subprocess.check_output([sys.executable, "-m", "nox", "--list", "--json", "-s", *verbs], cwd=ROOT)
    sessions = {session["session"] for session in json.loads(listing)}

    for command in commands:
        expanded = re.sub(r"dist/ci/\S+\.whl", shlex.quote(str(wheel)), command).replace("$BUILDKITE_TAG", "v1.2.3")
        program, flag, verb, *options = shlex.split(expanded)
        assert os.access(ROOT / program, os.X_OK)
        assert (flag, verb in sessions, options[:1] in ([], ["--"])) == ("-s", True, True), command
        parse([verb, *options[1:]])
