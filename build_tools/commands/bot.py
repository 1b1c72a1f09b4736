"""Answer a `/ci` comment on a pull request.

The comment workflow runs this. It reads the event and its settings from the variables listed in docs/ci.md.
"""

import argparse

from build_tools.automation.bot import handler, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The bot has no options: a command line would show its tokens to other processes."""


def run(args: argparse.Namespace) -> None:
    print(handler.handle(settings.read_event()))
