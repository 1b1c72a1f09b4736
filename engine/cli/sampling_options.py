"""The flags that say how tokens are drawn."""

import argparse
from typing import Any

from engine.common.sampling_params import SamplingParams

_FLAGS = {
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "sample from the K likeliest tokens"),
    "top_p": (float, "P", "sample from the likeliest tokens that add up to P"),
    "min_p": (float, "P", "sample from tokens at least P as likely as the best"),
    "repetition_penalty": (float, "R", "above 1, discourage tokens already seen"),
    "presence_penalty": (float, "X", "subtract this from the logit of a token that is in the output"),
    "frequency_penalty": (float, "X", "subtract this for each time that it is"),
}


def add_sampling_arguments(group: argparse._ArgumentGroup, *, greedy: bool = True) -> None:
    for name, (kind, metavar, text) in _FLAGS.items():
        if greedy and name == "temperature":
            text += ", and the default unless a filter or a seed is given"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)


def sampling_options(args: argparse.Namespace, *others: str) -> dict[str, Any]:
    """The fields of SamplingParams that were given. `others` are those for which the command has flags of its own."""
    return {name: getattr(args, name) for name in (*_FLAGS, *others) if getattr(args, name) is not None}


def has_filter(params: SamplingParams) -> bool:
    return params.top_k > 0 or params.top_p < 1 or params.min_p > 0
