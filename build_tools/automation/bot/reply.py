"""The bot's one reply to a comment, which is also its lock on that comment.

Every delivery of an event may post a reply. The one with the lowest id stands, and only the delivery that posted it
may act. The reply outlives the process, so a later delivery finds it too.
"""

import contextlib
import secrets
from datetime import timedelta

from build_tools.automation.bot.github import Comment, Event, GitHub
from build_tools.automation.bot.rest import ApiError

WORKFLOW_LOGIN = "github-actions[bot]"


class Reply:
    def __init__(self, github: GitHub, event: Event) -> None:
        self._github, self._comment = github, event.comment
        self._thread = f"{github.repo}/issues/{event.pull_number}/comments"
        self._subject = f"<!-- pinion-ci reply to {event.comment.id} "
        self._marker = f"{self._subject}by {secrets.token_hex(8)} -->"
        self._posted: Comment | None = None

    def earlier(self) -> Comment | None:
        """Return the reply of an earlier delivery."""
        return min(self._replies_by(WORKFLOW_LOGIN), key=lambda reply: reply.id, default=None)

    def claim(self, text: str) -> bool:
        """Post the reply, and return whether this delivery is the one that may act."""
        self._posted = Comment.from_json(self._github.call("POST", self._thread, body=self._body(text)))
        replies = {reply.id: reply for reply in [*self._replies_by(self._posted.author), self._posted]}
        first = replies.pop(min(replies))
        # More than one of them is ours if a post timed out after succeeding.
        for reply in replies.values():
            if reply.body.startswith(self._marker):
                # A surplus reply is only untidy, which is no reason to stop.
                with contextlib.suppress(ApiError):
                    self._github.call("DELETE", f"{self._github.repo}/issues/comments/{reply.id}")
        self._posted = first if first.body.startswith(self._marker) else None
        return self._posted is not None

    def say(self, text: str) -> None:
        """Make this the text of the reply, unless another delivery has replied first."""
        if self._posted is None:
            self.claim(text)
        else:
            self.rewrite(self._posted, text)

    def rewrite(self, reply: Comment, text: str) -> None:
        self._github.call("PATCH", f"{self._github.repo}/issues/comments/{reply.id}", body=self._body(text))

    def _body(self, text: str) -> dict[str, str]:
        return {"body": f"{self._marker}\n@{self._comment.author} {text}"}

    def _replies_by(self, author: str) -> list[Comment]:
        since = self._comment.created_at - timedelta(seconds=1)
        comments = map(Comment.from_json, self._github.pages(self._thread, {"since": f"{since:%Y-%m-%dT%H:%M:%SZ}"}))
        # Anyone can type the marker, so the author counts as well.
        return [comment for comment in comments if comment.author == author and comment.body.startswith(self._subject)]
