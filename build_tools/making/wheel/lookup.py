"""Finding the wheel on an index whose libraries a checkout can take."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from build_tools.descriptions.record import RECORD_SUFFIX, Record
from build_tools.fetch.http import Client, NotFoundError, local_path, redacted
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError

MAX_WHEELS = 1000


def find_wheel(index: str, project: str, differences: Callable[[Record], list[str]], store: Store) -> Path:
    """Download the newest wheel for this processor whose build record has no `differences`, and no other."""
    where, base = redacted(index), index.rstrip("/").removesuffix("/simple")
    store.require_online([] if local_path(index) else [f"the index {where}"])
    client = Client(replace(store.client.settings, index_urls=[f"{base}/simple"], find_links=[]))
    files = [file for file in list_files(project, client) if file.is_linux_wheel(machine.processor())]
    files = sorted((file for file in files if not file.yanked), key=lambda file: file.version, reverse=True)
    if not files:
        raise UsageError(
            f"{where} has no wheel of {project} for {machine.processor()}. Name a folder of `nox -s index`, or its URL."
        )
    refusals = []
    for file in files[:MAX_WHEELS]:
        try:
            found = differences(Record.parse(client.read(file.url + RECORD_SUFFIX), file.filename))
        except (NotFoundError, FileNotFoundError):
            found = ["the index has no build record beside it, as `nox -s index` writes"]
        except UsageError as error:
            found = [str(error)]
        if not found:
            log.info("%s has this tree's native inputs.", file.filename)
            return store.download(file, client)
        refusals.append((file.filename, found))
    nearest, found = min(refusals, key=lambda refusal: len(refusal[1]))
    listed = "".join(f"\n  {line}" for line in found)
    raise ToolError(
        f"none of the {len(refusals)} newest wheels on {where} has this tree's native inputs. The nearest is {nearest}:"
        f"{listed}\nCompile them: `nox -s develop` alone does."
    )
