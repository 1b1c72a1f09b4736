"""Answer a `/ci` comment on a pull request.

The comment workflow runs this. It reads the event and its settings from the variables listed in docs/ci.md.
"""

import functools
import os
import re
from collections.abc import Callable

from build_tools.automation.bot import grammar
from build_tools.automation.bot.buildkite import Buildkite
from build_tools.automation.bot.github import Event, GitHub, read_event
from build_tools.automation.bot.reply import Reply
from build_tools.automation.bot.review import doubt_about_head
from build_tools.support.errors import ToolError

WORKING = "Asking Buildkite. If this message stays, look at the workflow's log and the pipeline's page."


class Declined(Exception):
    """The command will not be carried out. This is an answer, not a failure."""


def run() -> None:
    """It has no options: a command line would show its tokens to other processes."""
    print(handle(read_event()))


def handle(event: Event | None) -> str:
    """Act on the comment at most once, reply to it, and return what happened."""
    if event is None or (command := grammar.parse(event.comment.body)) is None:
        return "No command."
    github = GitHub()
    reply = Reply(github, event)
    try:
        if earlier := reply.earlier():
            # That delivery may have died between making the build and saying so.
            if earlier.body.endswith(WORKING) and (started := Buildkite().started_by(event.comment)):
                reply.rewrite(earlier, started)
            return "Already answered."
        action = _decide(github, event, command)
        if not reply.claim(WORKING):
            return "Already answered."
        outcome = action()
    except Declined as answer:
        outcome = str(answer)
    except Exception as error:
        _deliver(reply, _explanation(error))
        raise
    _deliver(reply, outcome)
    return outcome


def _decide(github: GitHub, event: Event, command: grammar.Command) -> Callable[[], str]:
    """Return the action that the command calls for, having changed nothing."""
    comment = event.comment
    if command.verb == "help":
        raise Declined(grammar.HELP)
    listed = re.split(r"[\s,;@\"']+", os.environ.get("CI_ALLOWED_USERS", "").lower())
    if not (comment.author.lower() in listed or github.can_write(comment.author)):
        raise Declined(
            "Only people with write access, or on the `CI_ALLOWED_USERS` list, can do that. Ask one of them."
        )
    current = github.comment(comment.id)
    if current is None or grammar.parse(current.body) != command:
        raise Declined("Nothing was done: your command was edited or deleted before I got to it. Write a new comment.")

    buildkite = Buildkite()
    pull = github.pull_request(event.pull_number)
    if command.verb == "cancel":
        return functools.partial(buildkite.cancel, pull)
    # A closed pull request does not show pushes, so reopening it can move its head without one.
    if not (pull.is_open and event.pull_was_open):
        raise Declined("Nothing was built: this pull request is closed, or was when you commented.")
    if command.verb == "retry":
        return functools.partial(buildkite.retry, pull)
    if doubt := doubt_about_head(github, pull, comment, command.sha):
        again = f"/ci run{' all' if command.everything else ''} {pull.head_sha}"
        raise Declined(f"Nothing was built: {doubt}. Review the head, {pull.head_sha}, then comment `{again}`.")
    return functools.partial(buildkite.start, pull, comment, everything=command.everything)


def _explanation(error: Exception) -> str:
    known = isinstance(error, ToolError)
    reason = str(error) if known else f"The bot met an unexpected {type(error).__name__}. See the workflow's log."
    # Indented as code, so that nothing a service said is read as Markdown, a mention or a command.
    return f"That failed. Once it is put right, write a new comment.\n\n    {' '.join(reason.split())}"


def _deliver(reply: Reply, text: str) -> None:
    try:
        reply.say(text)
    except ToolError as error:
        raise ToolError(f"{error} The reply would have been: {text}") from None
