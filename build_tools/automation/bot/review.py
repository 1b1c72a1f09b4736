"""Decides whether a pull request's head is the commit that a commenter had in front of them.

A comment's event names no commit, and the author may push before the bot looks. A commit's dates are the author's
to choose. The time at which GitHub first saw a commit, as its check suites give it, proves nothing either: the
author can push it early, cover it with a harmless one and bring it back after the comment. The branch's activity
log has every move of the branch by GitHub's clock, so its newest entry says since when the head has stood.
"""

from datetime import timedelta

from build_tools.automation.bot.github import Comment, GitHub, PullRequest, parse_time
from build_tools.automation.bot.rest import ApiError

# A pull request's page trails a push by some seconds, and both times are rounded to whole ones.
SETTLING_TIME = timedelta(seconds=10)


def doubt_about_head(github: GitHub, pull: PullRequest, comment: Comment, named_sha: str | None) -> str | None:
    """Return why the head may not be what the commenter reviewed, or None if it is."""
    if named_sha == pull.head_sha:
        return None
    if named_sha and not pull.head_sha.startswith(named_sha):
        return f"`{named_sha}` is not the head of this pull request"
    # A short SHA needs the log too: a commit with a chosen prefix takes seconds to make.
    if pull.head_repository is None:
        return "the fork is gone, so I cannot tell when its branch last moved"
    # The newest push, force push, merge, creation or deletion.
    params = {"ref": f"refs/heads/{pull.head_branch}", "direction": "desc", "per_page": 1}
    try:
        moves = github.call("GET", f"/repos/{pull.head_repository}/activity", params=params)
    except ApiError as error:
        return f"I cannot tell when the branch last moved, as its activity log gave {error.status or 'no answer'}"
    if moves and parse_time(moves[0]["timestamp"]) > comment.created_at:
        return "the head moved after your comment was written"
    if not moves or moves[0]["after"] != pull.head_sha:
        return "the branch's activity log does not show when the head was pushed"
    if parse_time(moves[0]["timestamp"]) > comment.created_at - SETTLING_TIME:
        return "the head moved just before your comment, so you may not have seen it"
    return None
