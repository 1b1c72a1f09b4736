"""Only the commit that the commenter saw is built."""

import random

import pytest
from fake_services import FORK, REPOSITORY

REVIEWED = "a" * 40
UNSEEN = "b" * 40


def assert_asks_for_the_sha(github, buildkite, reason, command="/ci run"):
    assert buildkite.builds == []
    assert reason in github.replies[-1]
    assert f"`{command} {github.head}`" in github.replies[-1]


@pytest.mark.parametrize("command", ["/ci run", "/ci run all"])
def test_a_push_after_the_comment_builds_nothing(github, buildkite, deliver, command):
    event = github.comment(command)
    github.wait(1)
    github.push(UNSEEN)
    assert deliver(event) == 0
    assert_asks_for_the_sha(github, buildkite, "moved after your comment", command)


def test_an_old_commit_brought_back_after_the_comment_builds_nothing(github, buildkite, deliver):
    for sha in (UNSEEN, REVIEWED):
        github.push(sha)
        github.wait(3600)
    event = github.comment("/ci run")
    github.wait(1)
    github.push(UNSEEN)
    deliver(event)
    assert_asks_for_the_sha(github, buildkite, "moved after your comment")


@pytest.mark.parametrize("seconds", [0, 9])
def test_a_push_just_before_the_comment_builds_nothing(github, buildkite, deliver, seconds):
    github.push(UNSEEN)
    github.wait(seconds)
    deliver(github.comment("/ci run"))
    assert_asks_for_the_sha(github, buildkite, "just before your comment")


def test_a_push_after_the_check_does_not_change_what_is_built(github, buildkite, deliver):
    buildkite.before("POST", lambda: github.push(UNSEEN))
    deliver(github.comment("/ci run"))
    assert [build["commit"] for build in buildkite.builds] == [REVIEWED]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda github: github.push(UNSEEN, logged=False), "does not show"),
        (lambda github: github.activity[FORK].clear(), "does not show"),
        (lambda github: github.activity.pop(FORK), "gave 404"),
        (lambda github: github.fail("/activity", 502, times=99), "gave 502"),
        (lambda github: setattr(github, "head_repository", None), "fork is gone"),
    ],
    ids=["log-lags", "log-empty", "private-fork", "log-down", "deleted-fork"],
)
def test_without_evidence_it_asks_for_the_sha_and_then_builds_it(github, buildkite, deliver, spoil, reason):
    spoil(github)
    deliver(github.comment("/ci run"))
    assert_asks_for_the_sha(github, buildkite, reason)

    deliver(github.comment(f"/ci run {github.head}"))
    assert [build["commit"] for build in buildkite.builds] == [github.head]


def test_a_named_commit_that_is_no_longer_the_head_is_not_built(github, buildkite, deliver):
    event = github.comment(f"/ci run {REVIEWED}")
    github.push(UNSEEN)
    deliver(event)
    assert_asks_for_the_sha(github, buildkite, "is not the head")


def test_a_short_sha_is_not_fooled_by_a_commit_with_the_same_prefix(github, buildkite, deliver):
    event = github.comment(f"/ci run {REVIEWED[:7]}")
    github.wait(1)
    github.push(REVIEWED[:7] + UNSEEN[7:])
    deliver(event)
    assert_asks_for_the_sha(github, buildkite, "moved after your comment")


def test_other_branches_and_odd_branch_names_do_not_get_in_the_way(github, buildkite, deliver):
    github.head_repository, github.head_branch = REPOSITORY, "fix/#1&ref=main+$(x)"
    github.push(REVIEWED)
    github.wait(60)
    event = github.comment(f"/ci run {REVIEWED[:7]}")
    github.wait(1)
    github.push(UNSEEN, branch="main")
    deliver(event)
    assert [build["commit"] for build in buildkite.builds] == [REVIEWED]


@pytest.mark.parametrize(("then", "now"), [("closed", "open"), ("open", "closed")])
def test_a_closed_or_since_reopened_pull_request_is_not_built(github, buildkite, deliver, then, now):
    github.state = then
    event = github.comment("/ci run")
    github.state = now
    deliver(event)
    assert buildkite.builds == []
    assert "closed" in github.replies[0]


@pytest.mark.parametrize("withdraw", [lambda comments, key: comments[key].update(body="Not yet."), dict.pop])
def test_a_command_that_was_edited_or_deleted_is_not_carried_out(github, buildkite, deliver, withdraw):
    event = github.comment("/ci run")
    withdraw(github.comments, event["comment"]["id"])
    deliver(event)
    assert buildkite.builds == []
    assert "edited or deleted" in github.replies[0]


def test_whatever_the_pushes_only_the_head_at_the_time_of_the_comment_is_built(github, buildkite, deliver):
    rng = random.Random(0)

    def push_about(log_may_lag):
        for left in reversed(range(rng.randrange(3))):
            github.push(rng.choice([REVIEWED, UNSEEN, "c" * 40]), logged=not (log_may_lag and left == 0))
            github.wait(rng.choice([0, 1, 60]))

    seen = {}
    for _ in range(40):
        github.push(github.head)
        push_about(log_may_lag=False)
        github.wait(rng.choice([0, 60]))
        event = github.comment("/ci run")
        seen[str(event["comment"]["id"])] = github.head
        push_about(log_may_lag=rng.random() < 0.5)
        deliver(event)

    assert 5 < len(buildkite.builds) < 35
    assert all(build["commit"] == seen[build["meta_data"]["github-comment"]] for build in buildkite.builds)
