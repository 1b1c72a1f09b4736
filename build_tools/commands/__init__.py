"""One module a verb of `python -m build_tools`, and what they share in those that start with `_`.

A module's docstring is its help. It defines `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""

# The verbs that take --verbose, to show each download and each compiled file.
BUILDING = ("build_extension", "build_wheel", "develop", "pins", "reproduce", "verify")
# The verbs that the command `pinion-build` offers. They need no checkout, and only that distribution's dependencies.
STANDALONE = (
    "attest",
    "bisect",
    "build_extension",
    "cache",
    "check_wheel",
    "diff_wheels",
    "index",
    "reproduce",
    "verify",
)
