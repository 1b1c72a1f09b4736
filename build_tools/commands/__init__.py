"""One module a verb of `python -m build_tools`, and what they share in those that start with `_`.

A module's docstring is its help. It defines `add_arguments(parser)` and `run(args)`, which may return an exit status.
"""

import re

# The verbs that take --verbose, to show each download and each compiled file.
BUILDING = ("build_extension", "build_matrix", "build_wheel", "develop", "install", "pins", "reproduce", "verify")
# The verbs that the command `pinion-build` offers. They need no checkout, and only that distribution's dependencies.
STANDALONE = (
    "attest",
    "bisect",
    "build_extension",
    "build_matrix",
    "build_wheel",
    "cache",
    "check_env",
    "check_wheel",
    "develop",
    "diff_wheels",
    "index",
    "install",
    "pins",
    "reproduce",
    "verify",
)


def without_nox(message: str) -> str:
    """A message for someone who has `pinion-build` in its place."""
    return re.sub(rf"`nox -s ({'|'.join(STANDALONE)})\b(?: --(?= ))?", r"`pinion-build \1", message)
