"""The `install` command that mends a package, from the source that it really came from.

A bare name is given only where an index is seen to have that very source, since a stranger may own the name.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import Distribution

from packaging.version import InvalidVersion, Version

from build_tools.descriptions.extension import Extension
from build_tools.descriptions.record import EXTENSION_FILE_NAME, Record
from build_tools.fetch.http import Client, local_path, redacted
from build_tools.fetch.index import IndexFile, list_files
from build_tools.fetch.settings import pip_settings
from build_tools.shipping.environment.packages import DirectUrl, source_tree
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.typed import parse_json

# In .dist-info. direct_url.json has no room for an index or for options.
REQUEST_FILE = "pinion_install.json"

_PATIENCE_S = 5
_NAME_IT = "Give `install` its source as a folder, an sdist or a git address, or name your index with --index."


@dataclass(frozen=True)
class InstallRequest:
    """What `install` was asked for, in words that hold in any folder."""

    arguments: list[str]
    format_version: int = 1


@dataclass(frozen=True)
class Cure:
    arguments: list[str] = field(default_factory=list)  # of `install`, but for --into
    advice: str = ""  # where there are none


def cure_for(package: Distribution) -> Cure:
    with suppress(UsageError):
        return Cure(parse_json(package.read_text(REQUEST_FILE) or "", InstallRequest, REQUEST_FILE, "", 1).arguments)
    if (package.read_text("INSTALLER") or "").strip() == "conda":
        return Cure(advice="conda installed it, so have conda install its build for this torch.")
    extension = None
    with suppress(UsageError):
        extension = Record.parse((package.read_text(EXTENSION_FILE_NAME) or "").encode(), "").extension
    cure = _source(package, extension)
    return Cure([*cure.arguments, *_options(extension)]) if cure.arguments and extension else cure


def _source(package: Distribution, extension: Extension | None) -> Cure:
    direct = DirectUrl.of(package)
    path = direct and local_path(direct.url)
    if extension and (origin := extension.origin).git:
        return Cure([git_spec(origin.git, origin.commit, origin.subdirectory)])
    if direct and direct.vcs_info and direct.vcs_info.vcs == "git":
        return Cure([git_spec(direct.url, direct.vcs_info.commit_id, direct.subdirectory)])
    if tree := source_tree(package):
        return Cure(advice=f"It is installed for editing, so build it again in {tree}.")
    if direct and path and path.suffix != ".whl" and path.exists():
        return Cure([str(path / direct.subdirectory if path.is_dir() else path)])
    if extension:
        for file in _on_indexes(package.name) if origin.sdist else ():
            if file.sha256 == origin.digest:
                return Cure([f"{package.name}=={file.version}"])
        source = f"{origin.sdist}, which your indexes were not seen to have" if origin.sdist else "a folder"
        return Cure(advice=f"It was built from {source}. {_NAME_IT}")
    if direct:
        return Cure(advice=f"It came from {redacted(direct.url)}, which is no source to be had here. {_NAME_IT}")
    if package.read_text("RECORD") is None:
        return Cure(advice=f"Its own setup.py installed it, which keeps no note of where from. {_NAME_IT}")
    with suppress(InvalidVersion):
        release = Version(Version(package.version).public)
        files = [file for file in _on_indexes(package.name) if Version(file.version.public) == release]
        if any(not file.tags for file in files):
            return Cure([f"{package.name}=={release}"])
        if files:
            return Cure(
                advice="Your indexes have no sdist of it. Take its release for this torch, or `install` it from git."
            )
    return Cure(advice=f"It does not say where it came from, and your indexes were not seen to have it. {_NAME_IT}")


def git_spec(url: str, commit: str, subdirectory: str) -> str:
    return f"git+{url}@{commit}" + f"#subdirectory={subdirectory}" * bool(subdirectory)


def _on_indexes(name: str) -> list[IndexFile]:
    try:
        return list_files(name, Client(replace(pip_settings(), retries=0, timeout=_PATIENCE_S)), strict=False)
    except ToolError:
        return []


def _options(extension: Extension) -> list[str]:
    choices = extension.choices
    return [
        *(f"--env={name}={value}" for name, value in choices.variables.items()),
        *(f"--config-setting={name}={value}" for name, values in choices.config_settings.items() for value in values),
        *(f"--patch={patch.name}" for patch in choices.patches),
        *["--ignore-torch-limit"] * choices.ignore_torch_limit,
        *["--as-written"] * bool(choices.as_written),
    ]
