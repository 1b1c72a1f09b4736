"""Install torch extensions into an environment, each as the wheel for its torch, Python and GPUs.

It never changes torch, and a failure leaves the environment as it was. Without --index it builds the wheels, which
runs the projects' own code.
"""

import argparse
from pathlib import Path

from build_tools.commands._extension import add_project_options, choices_of, printing_the_cure, usual_architectures
from build_tools.commands._options import interpreter
from build_tools.descriptions.host import Host
from build_tools.making.extension.build import build_extension
from build_tools.making.host import describe_host
from build_tools.shipping.environment.install import Builder, install, torch_of
from build_tools.shipping.environment.torch_build import channel_of
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.scratch import scratch_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "specs",
        nargs="+",
        metavar="SPEC",
        help="a requirement; without --index also a folder, an sdist, git or a wheel",
    )
    add("--into", required=True, type=interpreter, metavar="PYTHON", help="an interpreter, or an environment's folder")
    add("--index", metavar="URL", help="the root of an index that `index` wrote; nothing is then built")
    add("--cuda-archs", metavar="LIST", help="to build for (default: this machine's GPUs, or else as build_extension)")
    add_project_options(parser)


def run(args: argparse.Namespace) -> None:
    options = [
        *([] if args.cuda_archs is None else [f"--cuda-archs={args.cuda_archs}"]),
        *(f"--env={name}={value}" for name, value in args.env),
        *(f"--config-setting={name}={value}" for name, value in args.config_setting),
        *(f"--requires={each}" for each in args.requires),
        *(f"--patch={each}" for each in args.patch),
        *["--ignore-torch-limit"] * args.ignore_torch_limit,
    ]
    if args.index is not None and (options or not args.index):
        fault = f"{options[0].partition('=')[0]} is for a build" if options else "it is empty"
        raise UsageError(f"--index must name where the built wheels are, and {fault}. Leave one out.")
    host = describe_host(args.into)
    with scratch_folder() as folder, printing_the_cure(args.argv):
        source = args.index or Builder(lambda spec: _build(spec, args, host, folder), options)
        print(*install(args.specs, host, source), sep="\n")


def _build(spec: str, args: argparse.Namespace, host: Host, folder: Path) -> Path:
    torch = torch_of(host)
    if (channel := channel_of(torch)).build in ("rocm", "xpu"):
        raise UsageError(f"this is {torch}, and only CUDA and CPU builds can be built for. Use pip for {spec}.")
    python = host.markers["python_version"] + "t" * host.tags[0].split("-")[1].endswith("t")
    usual = (" ".join(map(str, host.gpus)) or usual_architectures()) if torch.cuda_major else "none"
    version = torch.version if "+" in torch.version else str(channel.torch)
    logs = Cache.from_environment().folder("logs")  # A failure's log must outlive this command.
    return build_extension(spec, version, choices_of(args, python, usual), args.requires, folder, logs)
