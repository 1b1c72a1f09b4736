"""Talk with a model in the terminal."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from engine.cli import flags
from engine.cli.reply_options import read_template
from engine.common.decoding import as_text
from engine.common.sampling_params import SamplingParams
from engine.config import EngineConfig
from engine.errors import ContextLengthError, GenerationError, RequestError
from engine.text.chat import Chat, Conversation
from engine.text.events import Reasoning, Text

if TYPE_CHECKING:
    from engine.loop.core import Engine
    from engine.loop.request import Request

_HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    parser.add_argument("--chat-template", metavar="FILE|TEXT", help="a Jinja template to use instead of the model's")
    sampling = flags.add_sampling_arguments(parser, "What is left out takes the model's own default.")
    sampling.add_argument("--max-tokens", type=int, metavar="N", help="of one reply (default: the rest of the context)")
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from engine.loop.core import Engine

    given = flags.given_flags(args, SamplingParams, "max_tokens")
    SamplingParams(**given)  # A bad value is refused before the model loads.
    template = read_template(args.chat_template)
    start = [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]
    with closing(Engine.load(EngineConfig(**flags.engine_options(args)))) as engine:
        chat = Chat(engine.model.need_tokenizer(), template)
        params = SamplingParams(**{"max_tokens": None, **engine.model.generation.defaults, **given})
        chat.render(Conversation([*start, {"role": "user", "content": "Hi"}]))  # With no template, it stops here.
        history = start
        for line in _lines():
            if line == "/clear":
                history = start
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _answer(engine, engine.intake.prepare(Conversation(asked), params, chat=chat))
                history = [*asked, {"role": "assistant", "content": reply}]
            except (RequestError, GenerationError) as error:
                cure = " /clear starts afresh." if isinstance(error, ContextLengthError) else ""
                print(f"error: {error}{cure}", file=sys.stderr)
    return 0


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  It gives input() editing and a history.
        print(_HELP, file=sys.stderr)
    while True:
        try:
            line = as_text(input("> " if interactive else "")).strip()
        except EOFError:
            return
        except UnicodeError as error:
            raise RequestError(f"The input is not in the terminal's encoding: {error}. Convert it.") from None
        if line == "/exit":
            return
        if line:
            yield line


def _answer(engine: "Engine", request: "Request") -> str:
    """Print a reply as it comes, with any reasoning on standard error, and return as much as was printed."""
    stream, shown = engine.submit([request], live=True), []
    try:
        while stream.unfinished or engine.busy:
            engine.advance()
            for event in (event for piece in stream.take() for event in piece.events):
                if isinstance(event, Reasoning):
                    print(event.text, end="", file=sys.stderr, flush=True)
                elif isinstance(event, Text):
                    shown.append(event.text)
                    print(event.text, end="", flush=True)
    except KeyboardInterrupt:
        engine.reset()
        engine.cancel(stream)
    print(flush=True)
    if request.error:
        raise GenerationError(request.error)
    return "".join(shown)
