"""One comment makes at most one build."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_services import BOT, PULL

from build_tools.automation.bot import rest
from build_tools.automation.bot.github import Comment, Event
from build_tools.automation.verbs.bot import handle


def test_a_second_delivery_changes_nothing(github, buildkite, deliver):
    event = github.comment("/ci run")
    assert (deliver(event), deliver(event)) == (0, 0)
    assert (len(buildkite.builds), github.count("POST")) == (1, 1)


def test_a_new_comment_makes_a_new_build(github, buildkite, deliver):
    deliver(github.comment("/ci run"))
    deliver(github.comment("/ci run"))
    assert len(buildkite.builds) == len(github.replies) == 2


@pytest.mark.usefixtures("deliver")
def test_simultaneous_deliveries_make_one_build_and_one_reply(github, buildkite):
    comment = Comment.from_json(github.comment("/ci run")["comment"])
    event = Event(comment, PULL, pull_was_open=True)
    # Hold each reply until all are on their way, so that no delivery has seen another's.
    github.before("POST", threading.Barrier(4, timeout=20).wait)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(handle, [event] * 4))

    assert outcomes.count("Already answered.") == 3
    assert len(buildkite.builds) == len(github.replies) == 1
    assert "Started [build 1]" in github.replies[0]


@pytest.mark.parametrize("status", [None, 500, 504], ids=["timeout", "500", "504"])
def test_a_create_call_that_fails_after_succeeding_is_found_not_repeated(
    github, buildkite, deliver, monkeypatch, status
):
    monkeypatch.setattr(rest, "TIMEOUT_SECONDS", 1)
    buildkite.fail("POST", status, carried_out=True)
    assert deliver(github.comment("/ci run")) == 0
    assert len(buildkite.builds) == buildkite.count("POST") == 1
    assert "Started [build 1]" in github.replies[0]


def test_a_build_that_shows_up_late_is_waited_for(github, buildkite, deliver, waits):
    def finish_creating():
        if len(waits) == 3:
            (request,) = [request for request in buildkite.requests if request.method == "POST"]
            buildkite.add_build(**request.body)

    buildkite.fail("POST", 504)
    buildkite.before("GET", finish_creating)
    assert deliver(github.comment("/ci run")) == 0
    assert "Started [build 1]" in github.replies[0]


def test_a_create_call_of_unknown_outcome_is_never_sent_again(github, buildkite, deliver):
    buildkite.fail("POST", 502)
    event = github.comment("/ci run")
    assert (deliver(event), deliver(event)) == (1, 0)
    assert buildkite.count("POST") == 1
    assert "answered 502" in github.replies[0]
    assert "may yet appear" in github.replies[0]


def test_a_reply_that_fails_after_succeeding_still_leaves_one_build_and_one_reply(github, buildkite, deliver):
    github.fail("POST", 502, carried_out=True)
    assert deliver(github.comment("/ci run")) == 0
    assert len(buildkite.builds) == len(github.replies) == 1
    assert "Started [build 1]" in github.replies[0]


def test_a_later_delivery_finishes_the_reply_of_one_that_died(github, buildkite, deliver):
    github.fail("PATCH", 500, times=rest.ATTEMPTS)
    event = github.comment("/ci run")
    assert deliver(event) == 1
    assert "would have been: Started [build 1]" in deliver.log

    assert deliver(event) == 0
    assert len(buildkite.builds) == len(github.replies) == 1
    assert "Started [build 1]" in github.replies[0]


def test_deleting_the_reply_does_not_allow_a_second_build(github, buildkite, deliver):
    event = github.comment("/ci run")
    deliver(event)
    del github.comments[max(github.comments)]
    deliver(event)
    assert len(buildkite.builds) == 1
    assert "Started [build 1]" in github.replies[0]


def test_a_second_delivery_of_cancel_spares_newer_builds_even_pages_later(github, buildkite, deliver):
    github.page_limit = 2
    cancel = github.comment("/ci cancel")
    for _ in range(5):
        github.comment("Chatter.")
    deliver(cancel)
    deliver(github.comment("/ci run"))
    deliver(cancel)
    assert buildkite.builds[0]["state"] == "scheduled"


def test_a_reply_typed_by_someone_else_does_not_silence_the_bot(github, buildkite, deliver):
    event = github.comment("/ci run")
    github.comment(f"<!-- pinion-ci reply to {event['comment']['id']} by 0 -->", "stranger")
    github.comment(f"<!-- pinion-ci reply to {event['comment']['id']}0 by 0 -->", BOT)
    deliver(event)
    assert len(buildkite.builds) == 1


def test_a_retry_whose_answer_was_lost_counts_as_done(github, buildkite, deliver):
    build = buildkite.add_build(branch=f"pull/{PULL}/head", commit=github.head, state="failed")
    buildkite.add_job(build, "lint", "failed")
    buildkite.fail("/retry", 502, carried_out=True)
    assert deliver(github.comment("/ci retry")) == 0
    assert "Retrying 1 failed job of" in github.replies[0]
