"""Add wheels to a static package index, and print its folder.

pip and uv install from DIR/simple/, or from a torch's own channel such as DIR/torch2.14.1.cu13/simple/, as a folder or
behind any web server. DIR/index.html has the commands. A file is never replaced, and two runs at once take turns.
"""

from datetime import timedelta
from pathlib import Path

from build_tools.arguments.parser import argument, option
from build_tools.arguments.values import days, output_folder
from build_tools.shipping.index.update import update_index
from build_tools.support.errors import UsageError


def run(
    folder: Path = argument("DIR", "the index, which need not exist yet", output_folder),
    wheels: list[Path] = argument("WHEEL", nargs="*"),
    max_age: timedelta | None = option(
        "DAYS", "remove the wheels added longer ago, but for the newest of each platform, torch and CUDA", days
    ),
) -> None:
    if folder.suffix == ".whl" or not (wheels or (folder / "simple").is_dir()):
        raise UsageError(f"{folder} is not an index. Name the index's folder first, and then the wheels to add.")
    update_index(folder, wheels, max_age)
    print(folder / "simple")
