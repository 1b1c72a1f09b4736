"""Starts, retries and cancels a pull request's builds on Buildkite. Each action returns the sentence for the reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import sleep
from typing import Any

import requests

from build_tools.automation.bot.github import Comment, PullRequest
from build_tools.automation.bot.rest import ApiError, RestClient, number_header, variable
from build_tools.automation.ci import RUN_ALL_VARIABLE
from build_tools.support.errors import ToolError

COMMENT_KEY = "github-comment"
LOOKUP_DELAYS_SECONDS = (2, 8, 20, 30)
UNFINISHED_STATES = ("creating", "scheduled", "running", "failing")
CANCELLED_STATES = ("canceling", "canceled")


@dataclass(frozen=True)
class Build:
    number: int
    url: str
    commit: str
    state: str
    failed_jobs: tuple[str, ...]

    @classmethod
    def from_json(cls, data: Any) -> "Build":
        # A build lists only the latest job of each step, so one that was retried is not among them.
        failed_jobs = tuple(
            job["id"] for job in data["jobs"] if job["type"] == "script" and job["state"] in ("failed", "timed_out")
        )
        return cls(data["number"], data["web_url"], data["commit"], data["state"], failed_jobs)

    def __str__(self) -> str:
        return f"[build {self.number}]({self.url}) of {self.commit}"


class Buildkite(RestClient):
    name = "Buildkite"
    access_hint = (
        "Check BUILDKITE_ORGANIZATION and BUILDKITE_PIPELINE, "
        "and that BUILDKITE_API_TOKEN has the scopes read_builds and write_builds."
    )
    longest_wait_seconds = 120

    def __init__(self) -> None:
        super().__init__("BUILDKITE_API_URL", "BUILDKITE_API_TOKEN", {})
        organization, pipeline = variable("BUILDKITE_ORGANIZATION", "a slug"), variable("BUILDKITE_PIPELINE", "a slug")
        self._builds = f"/v2/organizations/{organization}/pipelines/{pipeline}/builds"

    def rate_limit_wait(self, response: requests.Response, attempt: int) -> float | None:
        if response.status_code != 429:
            return None
        # Every answer describes both the organization's limit and the user's. Only a spent one is waited for.
        resets = [
            number_header(response, f"{limit}-Reset")
            for limit in ("RateLimit", "RateLimit-User")
            if not number_header(response, f"{limit}-Remaining")
        ]
        return max((seconds for seconds in resets if seconds is not None), default=60) + 1

    def started_by(self, comment: Comment) -> str | None:
        """Name the build that this comment made, if there is one."""
        builds = self._find({f"meta_data[{COMMENT_KEY}]": comment.id})
        return f"Started {builds[0]}." if builds else None

    def start(self, pull: PullRequest, comment: Comment, *, everything: bool) -> str:
        # The reply that normally stops a second delivery can be deleted.
        if started := self.started_by(comment):
            return started
        try:
            # The API has no idempotency key, so a second try could make a second build.
            answer = self.call("POST", self._builds, body=_request(pull, comment, everything=everything), once=True)
            return f"Started {Build.from_json(answer)}."
        except ApiError as error:
            if not error.may_have_happened:
                raise
            for delay in LOOKUP_DELAYS_SECONDS:
                sleep(delay)
                try:
                    if started := self.started_by(comment):
                        return started
                except ApiError:
                    break
            raise ToolError(
                f"{error} I found no build, but one may yet appear, so I did not ask twice. "
                "Look at the pipeline's page before you comment again."
            ) from None

    def retry(self, pull: PullRequest) -> str:
        builds = self._find({"branch": _branch(pull), "commit": pull.head_sha})
        if not builds:
            return f"Nothing was retried: the head, {pull.head_sha}, has no build. Start one with `/ci run`."
        build = builds[0]
        if build.state in CANCELLED_STATES:
            return _cannot_retry(build)
        if not build.failed_jobs:
            return f"Nothing was retried: {build} has no failed job (it is `{build.state}`)."
        for job in build.failed_jobs:
            try:
                # Safe to repeat: Buildkite retries each job id only once.
                self.call("PUT", f"{self._builds}/{build.number}/jobs/{job}/retry")
            except ApiError:
                # Refused too when it is already done: by a person, or by a try whose answer was lost.
                if (now := self._as_it_is_now(build)).state in CANCELLED_STATES:
                    return _cannot_retry(now)
                if job in now.failed_jobs:
                    raise
        count = len(build.failed_jobs)
        return f"Retrying {count} failed job{'s' if count > 1 else ''} of {build}."

    def cancel(self, pull: PullRequest) -> str:
        builds = self._find({"branch": _branch(pull), "state[]": UNFINISHED_STATES})
        outcomes = [self._cancel(build) for build in builds]
        return "\n".join(outcomes) or "Nothing was cancelled: this pull request has no unfinished build."

    def _cancel(self, build: Build) -> str:
        for delay in (0, *LOOKUP_DELAYS_SECONDS):
            if delay:
                sleep(delay)
            try:
                self.call("PUT", f"{self._builds}/{build.number}/cancel")
            except ApiError:
                was_creating, build = build.state == "creating", self._as_it_is_now(build)
                if build.state not in UNFINISHED_STATES:
                    return f"No need to cancel {build}: it is `{build.state}`."
                # Buildkite promises to cancel a build only once it is scheduled.
                if not was_creating:
                    raise
            else:
                return f"Cancelled {build}."
        return f"Could not cancel {build}: Buildkite is still creating it. Comment `/ci cancel` again."

    def _find(self, filters: Mapping[str, Any]) -> list[Build]:
        """Newest first."""
        return [Build.from_json(data) for data in self.pages(self._builds, filters)]

    def _as_it_is_now(self, build: Build) -> Build:
        return Build.from_json(self.call("GET", f"{self._builds}/{build.number}"))


def _cannot_retry(build: Build) -> str:
    return f"Buildkite retries no job of {build}, as it was cancelled. Start a new build with `/ci run`."


def _request(pull: PullRequest, comment: Comment, *, everything: bool) -> dict[str, Any]:
    request = {
        "commit": pull.head_sha,
        "branch": _branch(pull),
        "message": f"#{pull.number} {pull.title}",
        "env": {RUN_ALL_VARIABLE: "1"} if everything else {},
        "meta_data": {COMMENT_KEY: str(comment.id), "requested-by": comment.author},
        "pull_request_id": pull.number,
        "pull_request_base_branch": pull.base_branch,
        "ignore_pipeline_branch_filters": True,
    }
    if pull.head_clone_url:
        request["pull_request_repository"] = pull.head_clone_url
    return request


def _branch(pull: PullRequest) -> str:
    # Not the author's branch name: a fork's `main` would pass for ours in Buildkite's filters and secret policies.
    return f"pull/{pull.number}/head"
