"""Answers a file of requests as the server would, without HTTP."""

import json
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json
from tqdm.auto import tqdm

from engine.common import logs
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.loop.core import Engine
from engine.loop.driver import Driver
from engine.loop.stream import Piece, Stream
from engine.server import torchrun
from engine.server.api.chat import ChatBody
from engine.server.api.errors import ApiError, raise_failure, refusal
from engine.server.api.replies import Reply
from engine.server.api.responses import ResponsesBody
from engine.server.api.translate import Translator
from engine.server.batch_files import Line, Results, open_results, read_lines
from engine.server.config import MAX_CHOICES, ServerConfig
from engine.server.fingerprint import Fingerprint

_FIELDS = {"custom_id", "method", "url", "body"}

logger = logging.getLogger(__name__)


def run_batch(engine_config: EngineConfig, config: ServerConfig, source: Path, target: Path) -> None:
    logs.configure()
    if torchrun.is_follower(engine_config):
        torchrun.follow(engine_config)
        return
    lines = read_lines(source)
    with open_results(target, lines) as results:
        if earlier := len(results.done):
            logger.info("%s already has %d of the %d results.", target, earlier, len(lines))
        with closing(Engine.load(engine_config)) as engine, torchrun.leading(engine):
            _Batch(engine, config, results).run(lines)
        results.put_in_order()
    level = logging.WARNING if results.failed else logging.INFO
    logger.log(level, "Wrote %d results to %s, of which %d are errors.", len(lines), target, results.failed)


class _Open(NamedTuple):
    line: Line
    custom_id: str
    reply: Reply
    pieces: list[Piece]


class _Batch:
    def __init__(self, engine: Engine, config: ServerConfig, results: Results) -> None:
        translator = Translator(engine, config, MAX_CHOICES)
        self._models, self._fingerprint = translator.models, Fingerprint(engine.model, config)
        results.refuse_others(self._fingerprint_of)
        self._routes: dict[str, Callable[[bytes], Reply]] = {
            "/v1/chat/completions": partial(translator.chat, ChatBody),
            "/v1/completions": translator.completion,
            "/v1/responses": partial(translator.chat, ResponsesBody),
        }
        self._driver, self._results = Driver(engine), results
        self._most_open = 2 * engine.limits.max_num_seqs
        self._open: dict[Stream, _Open] = {}
        self._custom_ids: set[str] = set()

    def run(self, lines: list[Line]) -> None:
        try:
            for line in tqdm(lines, unit="request", disable=None):
                self._start(line)
                self._work(leaving=self._most_open)
            self._work(leaving=0)
        finally:
            self._write_ended()

    def _fingerprint_of(self, name: str) -> str | None:
        try:
            return self._fingerprint.of(self._models.require(name))
        except ApiError:
            return None

    def _start(self, line: Line) -> None:
        custom_id = None
        try:
            given = _envelope(line.text)
            if (custom_id := given["custom_id"]) in self._custom_ids:
                raise RequestError("An earlier line has this custom_id. Give each its own.", "custom_id")
            self._custom_ids.add(custom_id)
            if line.id in self._results.done:
                return
            reply = self._read(given)
        except (ApiError, RequestError) as error:
            self._fail(line, custom_id, refusal(error) if isinstance(error, RequestError) else error)
            return
        self._open[stream := Stream(reply.requests)] = _Open(line, custom_id, reply, [])
        self._driver.submit(stream)

    def _read(self, given: dict[str, Any]) -> Reply:
        if given.keys() != _FIELDS:
            raise RequestError(f"A line must have exactly the fields {', '.join(sorted(_FIELDS))}.")
        if given["method"] != "POST" or str(given["url"]) not in self._routes:
            raise RequestError(f"The method must be POST, and the url {' or '.join(self._routes)}.", "url")
        reply = self._routes[given["url"]](json.dumps(given["body"]).encode())
        if reply.streamed:
            raise RequestError("A batch cannot be streamed. Leave out stream.", "stream")
        for request in reply.requests:
            request.compile()
        return reply

    def _work(self, *, leaving: int) -> None:
        while sum(len(stream.requests) for stream in self._open) > leaving:
            self._driver.work_until(lambda: any(map(Stream.has_news, self._open)))
            self._write_ended()

    def _write_ended(self) -> None:
        for stream in list(filter(Stream.has_news, self._open)):
            self._open[stream].pieces.extend(stream.take())
            if stream.unfinished:
                continue
            line, custom_id, reply, pieces = self._open.pop(stream)
            try:
                raise_failure(reply.requests)
            except ApiError as error:
                self._fail(line, custom_id, error)
                continue
            body = json.loads(reply.whole(pieces, stream.usage()))
            body["system_fingerprint"] = self._fingerprint_of(body["model"])
            response = {"status_code": 200, "request_id": body["id"], "body": body}
            self._results.add(line, {"custom_id": custom_id, "response": response, "error": None})

    def _fail(self, line: Line, custom_id: str | None, error: ApiError) -> None:
        response = {"status_code": error.status, "request_id": line.id, "body": error.body()}
        summary = {"code": error.code or "invalid_request", "message": f"Line {line.number}: {error}"}
        self._results.add(line, {"custom_id": custom_id, "response": response, "error": summary})


def _envelope(text: bytes) -> dict[str, Any]:
    try:
        given = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"It is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict) or not isinstance(given.get("custom_id"), str):
        raise RequestError("It must be a JSON object with a string as its custom_id.", "custom_id")
    return given
