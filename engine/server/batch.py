"""Answers a file of requests as the server would, without HTTP."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tqdm.auto import tqdm

from engine.config import EngineConfig
from engine.errors import RequestError
from engine.loop.stream import Piece, Stream
from engine.server import torchrun
from engine.server.api.errors import ApiError, as_api_error, raise_failure
from engine.server.api.fields import parse, read_object
from engine.server.api.models import Models
from engine.server.api.replies import Reply
from engine.server.batch_files import Line, Results, open_results, read_lines
from engine.server.config import ReplyConfig
from engine.server.fingerprint import Fingerprint
from engine.server.routes import OPENAI

_FIELDS = {"custom_id", "method", "url", "body"}

logger = logging.getLogger(__name__)


def run_batch(engine_config: EngineConfig, config: ReplyConfig, source: Path, target: Path) -> None:
    if torchrun.has_followed(engine_config):
        return
    lines = read_lines(source)
    with open_results(target, lines) as results:
        if earlier := len(results.done):
            logger.info("%s already has %d of the %d results.", target, earlier, len(lines))
        with torchrun.leading(engine_config) as engine:
            _Batch(Models(engine, config), Fingerprint(engine.model, config), results).run(lines)
        results.put_in_order()
    level = logging.WARNING if results.failed else logging.INFO
    logger.log(level, "Wrote %d results to %s, of which %d are errors.", len(lines), target, results.failed)


@dataclass
class _Job:
    line: Line
    custom_id: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)


class _Batch:
    def __init__(self, models: Models, fingerprint: Fingerprint, results: Results) -> None:
        self._engine, self._models, self._fingerprint, self._results = models.engine, models, fingerprint, results
        self._open: dict[Stream, tuple[_Job, Reply]] = {}
        self._custom_ids: set[str] = set()
        results.refuse_others(self._fingerprint_of)

    def run(self, lines: list[Line]) -> None:
        try:
            for line in tqdm(lines, unit="request", disable=None):
                with self._recording_errors(job := _Job(line)):
                    self._start(job)
                while sum(len(stream.requests) for stream in self._open) > 2 * self._engine.limits.max_num_seqs:
                    self._step()
            while self._open or self._engine.busy:
                self._step()
        finally:
            self._write_ended()

    def _fingerprint_of(self, name: str) -> str | None:
        with suppress(ApiError):
            return self._fingerprint.of(self._models.require(name))
        return None

    def _start(self, job: _Job) -> None:
        if not isinstance((given := read_object(job.line.text, "It")).get("custom_id"), str):
            raise RequestError("It must have a string as its custom_id.", "custom_id")
        job.custom_id = given["custom_id"]
        if job.custom_id in self._custom_ids:
            raise RequestError("An earlier line has this custom_id. Give each its own.", "custom_id")
        self._custom_ids.add(given["custom_id"])
        if job.line.id in self._results.done:
            return
        if given.keys() != _FIELDS:
            raise RequestError(f"A line must have exactly the fields {', '.join(sorted(_FIELDS))}.")
        if given["method"] != "POST" or str(given["url"]) not in OPENAI:
            raise RequestError(f"The method must be POST, and the url {' or '.join(OPENAI)}.", "url")
        job.names = (body := parse(OPENAI[given["url"]], json.dumps(given["body"]).encode())).names()
        if not isinstance(reply := body.answer(self._models), Reply) or reply.streamed:
            raise RequestError("A batch cannot be streamed. Leave out stream.", "stream")
        for request in reply.requests:
            request.compile()
        self._open[self._engine.submit(reply.requests)] = job, reply

    def _step(self) -> None:
        if self._engine.advance():
            self._write_ended()

    def _write_ended(self) -> None:
        for stream in list(filter(Stream.has_news, self._open)):
            job, reply = self._open[stream]
            job.pieces += stream.take()
            if not stream.unfinished:
                del self._open[stream]
                with self._recording_errors(job):
                    body = json.loads(reply.whole(raise_failure(job.pieces), stream.usage()))
                    body["system_fingerprint"] = self._fingerprint_of(body["model"])
                    self._record(job, {"status_code": 200, "request_id": body["id"], "body": body}, None)

    @contextmanager
    def _recording_errors(self, job: _Job) -> Iterator[None]:
        try:
            yield
        except (ApiError, RequestError) as caught:
            error = as_api_error(caught, job.names)
            summary = {"code": error.code or "invalid_request", "message": f"Line {job.line.number}: {error}"}
            self._record(job, {"status_code": error.status, "request_id": job.line.id, "body": error.body()}, summary)

    def _record(self, job: _Job, response: object, error: object) -> None:
        self._results.add(job.line, {"custom_id": job.custom_id, "response": response, "error": error})
