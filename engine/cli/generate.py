"""Complete one prompt and print the text."""

import argparse
from dataclasses import replace

import engine
from engine.cli import flags
from engine.common.sampling_params import SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, in the chat template")
    about = f"{flags.GREEDY_FIRST} What has no default takes the model's own."
    add = flags.add_sampling_arguments(parser, about).add_argument
    add("--max-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = flags.given_flags(args, SamplingParams, "max_tokens", "stop", "ignore_eos")
    asked = SamplingParams(**given)  # A bad value is refused before the model loads.
    samples = flags.has_filter(asked) or "seed" in args
    with engine.LLM(**flags.engine_options(args)) as llm:
        defaults = llm.get_default_sampling_params()
        given.setdefault("temperature", (defaults.temperature or 1) if samples else 0)
        params = replace(defaults, **given)
        if args.chat:
            (result,) = llm.chat([{"role": "user", "content": args.prompt}], params, use_tqdm=False)
        else:
            (result,) = llm.generate(args.prompt, params, use_tqdm=False)
    print(result.outputs[0].text)
    return 0
