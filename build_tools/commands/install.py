"""Install torch extensions into an environment, each as the wheel for its torch, Python and GPUs.

It never changes torch, and a failure leaves the environment as it was. Without --index it builds the wheels, which
runs the projects' own code.
"""

from pathlib import Path

from build_tools.arguments.parser import argument, option
from build_tools.arguments.values import interpreter
from build_tools.commands._extension import ProjectOptions, printing_the_cure, usual_architectures
from build_tools.descriptions.host import Host
from build_tools.making.extension.build import build_extension
from build_tools.making.host import describe_host
from build_tools.shipping.environment.install import install, torch_of
from build_tools.shipping.environment.packages import channel_of
from build_tools.shipping.environment.wheels import Builder
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.scratch import scratch_folder


def run(
    *,
    specs: list[str] = argument("SPEC", "a requirement; without --index also a folder, an sdist, git or a wheel"),
    into: str = option("PYTHON", "an interpreter, or an environment's folder", interpreter, required=True),
    index: str | None = option("URL", "the root of an index that `index` wrote; nothing is then built"),
    cuda_archs: str | None = option("LIST", "to build for (default: this machine's GPUs, or else as build_extension)"),
    project: ProjectOptions,
    argv: list[str],
) -> None:
    options = [*([] if cuda_archs is None else [f"--cuda-archs={cuda_archs}"]), *project.words()]
    if index is not None and (options or not index):
        fault = f"{options[0].partition('=')[0]} is for a build" if options else "it is empty"
        raise UsageError(f"--index must name where the built wheels are, and {fault}. Leave one out.")
    host = describe_host(into)
    with scratch_folder() as folder, printing_the_cure(argv):
        source = index or Builder(lambda spec: _build(spec, project, cuda_archs, host, folder), options)
        print(*install(specs, host, source), sep="\n")


def _build(spec: str, project: ProjectOptions, cuda_archs: str | None, host: Host, folder: Path) -> Path:
    torch = torch_of(host)
    if (channel := channel_of(torch)).build in ("rocm", "xpu"):
        raise UsageError(f"this is {torch}, and only CUDA and CPU builds can be built for. Use pip for {spec}.")
    python = host.markers["python_version"] + "t" * host.tags[0].split("-")[1].endswith("t")
    usual = (" ".join(map(str, host.gpus)) or usual_architectures()) if torch.cuda_major else "none"
    version = torch.version if "+" in torch.version else str(channel.torch)
    logs = Cache.from_environment().folder("logs")  # A failure's log must outlive this command.
    choices = project.choices(python, usual if cuda_archs is None else cuda_archs)
    return build_extension(spec, version, choices, project.requires, folder, logs)
