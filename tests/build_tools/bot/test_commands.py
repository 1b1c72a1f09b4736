"""What each command does, and who may give it."""

import pytest
from fake_services import FORK, PULL

HEAD = "a" * 40
BRANCH = f"pull/{PULL}/head"


def test_run_builds_the_head_and_replies_with_link_and_commit(github, buildkite, deliver):
    assert deliver(github.comment("/ci run")) == 0

    (build,) = buildkite.builds
    assert (build["commit"], build["env"]) == (HEAD, {})
    assert (build["pull_request_id"], build["pull_request_base_branch"]) == (PULL, "main")
    (reply,) = github.replies
    assert f"[build 1]({build['web_url']}) of {HEAD}" in reply


def test_a_forks_main_does_not_pass_for_ours(github, buildkite, deliver):
    github.head_branch = "main"
    deliver(github.comment("/ci run"))
    assert buildkite.builds[0]["branch"] == BRANCH
    assert buildkite.builds[0]["pull_request_repository"].endswith(f"/{FORK}.git")


def test_run_all_marks_the_build(github, buildkite, deliver):
    deliver(github.comment("/ci run all"))
    assert buildkite.builds[0]["env"] == {"CI_RUN_ALL": "1"}


@pytest.mark.parametrize(("role", "builds"), [("admin", 1), ("write", 1), ("triage", 0), ("read", 0), ("none", 0)])
def test_write_access_is_needed(github, buildkite, deliver, role, builds):
    github.roles["someone"] = role
    assert deliver(github.comment("/ci run", "someone")) == 0
    assert len(buildkite.builds) == builds
    assert ("write access" in github.replies[0]) == (not builds)


@pytest.mark.parametrize("command", ["/ci retry", "/ci cancel", f"/ci run {HEAD}"])
@pytest.mark.parametrize("login", ["stranger", "some-app[bot]"])
def test_a_stranger_never_reaches_buildkite(github, buildkite, deliver, command, login):
    assert deliver(github.comment(command, login)) == 0
    assert buildkite.requests == []
    assert "write access" in github.replies[0]


@pytest.mark.parametrize(
    ("listed", "builds"), [("ann,Friend", 1), ("@ann\r\n@friend\r\n", 1), ("ann; friend", 1), ("friendly, end", 0)]
)
def test_the_configured_list_grants_access(github, buildkite, deliver, monkeypatch, listed, builds):
    monkeypatch.setenv("CI_ALLOWED_USERS", listed)
    deliver(github.comment("/ci run", "FRIEND"))
    assert len(buildkite.builds) == builds


def test_a_near_miss_gets_help(github, buildkite, deliver):
    assert deliver(github.comment("/ci rnu")) == 0
    assert "`/ci run [SHA]`" in github.replies[0]
    assert buildkite.requests == []


def test_quotes_edits_and_plain_issues_are_ignored(github, buildkite, deliver):
    on_issue = github.comment("/ci run")
    del on_issue["issue"]["pull_request"]
    for event in (github.comment("> /ci run"), {**github.comment("/ci run"), "action": "edited"}, on_issue):
        assert deliver(event) == 0
    assert github.requests == buildkite.requests == []


def test_retry_takes_only_the_failed_jobs_of_the_heads_latest_build(github, buildkite, deliver):
    older = buildkite.add_build(branch=BRANCH, commit=HEAD, state="failed")
    buildkite.add_job(older, "lint", "failed")
    latest = buildkite.add_build(branch=BRANCH, commit=HEAD, state="failed")
    for state in ("passed", "failed", "timed_out", "canceled", "waiting_failed", "running"):
        buildkite.add_job(latest, state, state)
    buildkite.add_job(latest, "downstream", "failed", kind="trigger")
    buildkite.add_job(buildkite.add_build(branch="main", commit=HEAD), "lint", "failed")

    assert deliver(github.comment("/ci retry")) == 0

    scheduled = [
        (build["number"], job["step_key"])
        for build in buildkite.builds
        for job in build["jobs"]
        if job["state"] == "scheduled"
    ]
    assert scheduled == [(2, "failed"), (2, "timed_out")]
    assert f"2 failed jobs of [build 2]({latest['web_url']}) of {HEAD}" in github.replies[0]


@pytest.mark.parametrize(
    ("commit", "state", "answer"), [("b" * 40, "failed", "has no build"), (HEAD, "passed", "has no failed job")]
)
def test_retry_says_when_there_is_nothing_to_retry(github, buildkite, deliver, commit, state, answer):
    buildkite.add_job(buildkite.add_build(branch=BRANCH, commit=commit, state=state), "lint", state)
    deliver(github.comment("/ci retry"))
    assert answer in github.replies[0]
    assert buildkite.count("PUT|POST") == 0


def test_cancel_stops_this_pull_requests_builds_on_every_page(github, buildkite, deliver):
    buildkite.page_limit = 2
    github.state = "closed"
    for index, state in enumerate(["running", "passed", "failing", "scheduled"]):
        buildkite.add_build(branch=BRANCH, commit=str(index) * 40, state=state)
    buildkite.add_build(branch="pull/70/head", commit=HEAD, state="running")

    assert deliver(github.comment("/ci cancel")) == 0

    assert [build["state"] for build in buildkite.builds] == ["canceled", "passed", "canceled", "canceled", "running"]
    assert github.replies[0].count("Cancelled [build") == 3


def test_a_build_that_finishes_while_it_is_being_cancelled_is_no_failure(github, buildkite, deliver):
    build = buildkite.add_build(branch=BRANCH, commit=HEAD, state="running")
    buildkite.before("/cancel", lambda: build.update(state="passed"))
    assert deliver(github.comment("/ci cancel")) == 0
    assert "it is `passed`" in github.replies[0]


@pytest.mark.parametrize("meanwhile", [False, True])
def test_retry_of_a_cancelled_build_says_to_start_another(github, buildkite, deliver, meanwhile):
    build = buildkite.add_build(branch=BRANCH, commit=HEAD, state="failing" if meanwhile else "canceled")
    buildkite.add_job(build, "lint", "failed")
    buildkite.before("/retry", lambda: build.update(state="canceling"))
    assert deliver(github.comment("/ci retry")) == 0
    assert "it was cancelled. Start a new build with `/ci run`" in github.replies[0]


def test_cancel_waits_for_a_build_that_is_still_being_created(github, buildkite, deliver, monkeypatch):
    build = buildkite.add_build(branch=BRANCH, commit=HEAD, state="creating")
    assert deliver(github.comment("/ci cancel")) == 0
    assert "still creating it" in github.replies[0]
    monkeypatch.setattr("build_tools.automation.bot.buildkite.sleep", lambda _: build.update(state="scheduled"))
    assert deliver(github.comment("/ci cancel")) == 0
    assert (build["state"], "Cancelled [build 1]" in github.replies[1]) == ("canceled", True)
