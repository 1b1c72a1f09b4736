"""Run the slow tests or the GPU tests against the installed wheel, or try the Arm wheel beside it under qemu."""

from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout, chosen_wheel, wheel_file, wheel_option
from build_tools.arguments.parser import argument, option
from build_tools.automation.installed import installed
from build_tools.automation.pytest_run import run_pytest, sharing_options
from build_tools.descriptions.target import ARM
from build_tools.fetch.environments import locked_environment
from build_tools.support import process
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text
from build_tools.support.machine import gpu_architectures


def run(
    marker: str = argument("{slow,gpu,arm}", "those on a GPU get both extras too", choices=("slow", "gpu", "arm")),
    wheel: Path | None = wheel_option(),
    arm_wheel: Path | None = option("FILE", "for arm (default: as for --wheel)", wheel_file),
) -> int:
    if (on_gpu := marker == "gpu") and not gpu_architectures():
        raise UsageError("this machine has no NVIDIA GPU, or no driver for it. `nox -s tests` runs without one.")
    if arm_wheel and marker != "arm":
        raise UsageError(f"the {marker} tests do not use --arm-wheel. Leave it out.")
    arguments = [str(ROOT / "tests"), "--slow", f"--junitxml={ROOT}/reports/{marker}_tests/junit.xml", "-m"]
    arguments += (
        [marker, f"--arm-wheel={chosen_wheel(arm_wheel, ARM)}"] if marker == "arm" else [f"{marker} and not arm"]
    )
    if marker == "slow" and not gpu_architectures():
        arguments += sharing_options()
    with installed(checkout().locks, chosen_wheel(wheel), "test", "cuda" if on_gpu else None) as environment:
        # Tests import these two from the checkout, which must not itself be on the path.
        for package in ("benchmarks", "build_tools"):
            (environment.site_packages / package).symlink_to(ROOT / package)
        if on_gpu:
            # Without a usable device, or without the extras, their tests would skip and the step would pass.
            probe = "import torch; torch.cuda.init()"
            process.run([environment.python, "-c", probe], cure="The GPU tests need a CUDA device.")
            extras = str(locked_environment(checkout().locks, "extras").site_packages)
            write_text(environment.site_packages / "extras.pth", f"import site; site.addsitedir({extras!r})\n")
        return int(run_pytest(environment.python, arguments, environment.path.parent, environment.variables()) != 0)
