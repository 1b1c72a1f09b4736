"""The `engine` command. Each subcommand is a module with `add_arguments` and `run`, which imports what it needs."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from engine.cli.command_line import CommandParser, config_flags, with_dashes
from engine.errors import EngineError, in_command, writing

_NAMES = ("generate", "chat", "serve", "run-batch", "bench", "doctor")
_COMMANDS = {name: import_module(f"engine.cli.{name.replace('-', '_')}") for name in _NAMES}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 the engine or a check failed, 2 bad usage or input."""
    parser = argparse.ArgumentParser(prog="engine", description="Pinion, an LLM inference engine.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=CommandParser)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    words = with_dashes(sys.argv[1:] if argv is None else argv)
    command = subparsers.choices.get(words[0], parser) if words else parser
    try:
        args = _parse(parser, command, words)
        with in_command(), writing(_output(), "send the output elsewhere"):
            try:
                status: int = args.run(args)
                sys.stdout.flush()
            except OSError:
                _drop_output()
                raise
    except EngineError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except ModuleNotFoundError as error:
        print(f"error: This command needs {error.name}. Install the wheel with its dependencies.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141  # As after `| head`.
    return status


def _output() -> str:
    return f"standard output ({os.path.realpath('/proc/self/fd/1')})"


def _drop_output() -> None:
    """If it cannot be written. Python would flush once more as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(parser: argparse.ArgumentParser, command: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    finder = CommandParser(command.prog, add_help=False)
    finder.add_argument("--config")
    finder.add_argument("--model")
    given = finder.parse_known_args(words)[0]
    if given.config is not None and "--config" in command.format_usage():
        # The flag comes once more, to end any list before the command line's own words.
        words = [words[0], *config_flags(given.config, command, words), f"--config={given.config}", *words[1:]]
    args, unknown = parser.parse_known_args(words)
    if unknown:
        # argparse would show the usage of `engine` alone, which lists no option.
        command.error(f"unrecognized arguments: {' '.join(unknown)}. See the usage above, and quote text with spaces.")
    if "named_model" in args:
        if (args.model or args.named_model) is None or (args.model and given.model not in (None, args.model)):
            command.error("give the model once, as MODEL or with --model")
        args.model = args.model or args.named_model
    return args
