"""Build the runtime or test image on Docker or podman, and generate text in it."""

import argparse
import os
import re

from build_tools.automation.images import stages
from build_tools.commands._checkout import checkout
from build_tools.commands._options import add_wheel_option, chosen_wheel
from build_tools.descriptions.derived import python_tag
from build_tools.fetch.environments import choose_lock
from build_tools.support.containers.runtime import connect

_IMAGE_NAME = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]{0,127})?", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_wheel_option(parser)
    parser.add_argument("--target", choices=["runtime", "test"], default="runtime", help="(default: runtime)")
    parser.add_argument("--tag", type=_image_name, help="(default: pinion-TARGET)")
    parser.add_argument(
        "--torch",
        choices=["cpu", "cuda"],
        help="torch's build (default: cpu where there is no GPU and an index offers it, otherwise cuda)",
    )
    parser.add_argument(
        "--base", metavar="IMAGE", help="(default: the one from `base_image` if it is here, otherwise Python's slim)"
    )
    parser.add_argument(
        "--model",
        type=_model,
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the hub id or folder to generate from (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    """Print the image's tag."""
    tag = args.tag or f"pinion-{args.target}"
    abi = python_tag(checkout().pins["python"])
    with connect() as runtime:
        lock = f"{args.target}-{args.torch}" if args.torch else choose_lock(checkout().locks, args.target, abi)
        stages.build(
            runtime, checkout(), chosen_wheel(args.wheel), target=args.target, lock=lock, tag=tag, base=args.base
        )
        stages.generate(runtime, tag, args.model)
    print(tag)


def _image_name(text: str) -> str:
    if not _IMAGE_NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an image name. Use lower case, as in team/pinion:1.0")
    return text


def _model(text: str) -> str:
    # pathlib would take "" for the working folder.
    if not (os.path.isdir(text) or re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII)):  # noqa: PTH112
        raise argparse.ArgumentTypeError(f"{text!r} is neither a folder nor a hub id such as owner/name")
    return text
