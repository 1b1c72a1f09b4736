"""What GitHub says of a comment, its author and its pull request."""

import json
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from build_tools.automation.bot.rest import ApiError, RestClient, number_header, variable
from build_tools.support.errors import UsageError


@dataclass(frozen=True)
class Comment:
    id: int
    author: str
    body: str
    created_at: datetime

    @classmethod
    def from_json(cls, data: Any) -> "Comment":
        # A deleted account's comments have no user.
        author = data["user"]["login"] if data["user"] else "ghost"
        return cls(data["id"], author, data["body"] or "", parse_time(data["created_at"]))


@dataclass(frozen=True)
class PullRequest:
    """`head_repository` and `head_clone_url` are None once the fork is deleted."""

    number: int
    title: str
    is_open: bool
    base_branch: str
    head_sha: str
    head_branch: str
    head_repository: str | None
    head_clone_url: str | None


@dataclass(frozen=True)
class Event:
    """A comment, as it was first written, and the state of its pull request at that time."""

    comment: Comment
    pull_number: int
    pull_was_open: bool


def read_event() -> Event | None:
    """Return the event, or None if it is anything but a new comment on a pull request."""
    path = Path(variable("GITHUB_EVENT_PATH", "a path"))
    try:
        data = json.loads(path.read_bytes())
        issue = data["issue"]
        # An edit keeps the comment's author and time, but others can make it, and at any time.
        if data["action"] != "created" or "pull_request" not in issue:
            return None
        return Event(Comment.from_json(data["comment"]), issue["number"], issue["state"] == "open")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is not an issue_comment event ({type(error).__name__}: {error}). Check GITHUB_EVENT_PATH."
        ) from None


class GitHub(RestClient):
    name = "GitHub"
    access_hint = "Check the workflow's permissions."
    # Its primary limit resets hourly, and until then not even a reply can be posted.
    longest_wait_seconds = 3660

    def __init__(self) -> None:
        headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
        super().__init__("GITHUB_API_URL", "GITHUB_TOKEN", headers)
        self.repo = f"/repos/{variable('GITHUB_REPOSITORY', 'OWNER/NAME')}"

    def rate_limit_wait(self, response: requests.Response, attempt: int) -> float | None:
        if response.status_code not in (403, 429):
            return None
        if (seconds := number_header(response, "retry-after")) is not None:
            return seconds
        reset = number_header(response, "x-ratelimit-reset")
        if number_header(response, "x-ratelimit-remaining") == 0 and reset is not None:
            return max(0, reset - time.time()) + 1
        if response.status_code == 429 or "rate limit" in response.text.lower():
            return 60 * 2.0 ** (attempt - 1)
        return None

    def can_write(self, login: str) -> bool:
        answer = self._get_if_present(f"{self.repo}/collaborators/{quote(login, safe='')}/permission")
        # `permission` folds the maintain role into write, triage into read, and custom roles into their base.
        return answer is not None and answer["permission"] in ("admin", "write")

    def pull_request(self, number: int) -> PullRequest:
        data = self.call("GET", f"{self.repo}/pulls/{number}")
        repository = data["head"]["repo"] or {}
        return PullRequest(
            number=number,
            title=data["title"],
            is_open=data["state"] == "open",
            base_branch=data["base"]["ref"],
            head_sha=data["head"]["sha"],
            head_branch=data["head"]["ref"],
            head_repository=repository.get("full_name"),
            head_clone_url=repository.get("clone_url"),
        )

    def comment(self, comment_id: int) -> Comment | None:
        data = self._get_if_present(f"{self.repo}/issues/comments/{comment_id}")
        return None if data is None else Comment.from_json(data)

    def _get_if_present(self, path: str) -> Any:
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise


def parse_time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
