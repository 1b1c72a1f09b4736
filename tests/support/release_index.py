"""A package index in a folder, holding tiny wheels that really install."""

import os
import zipfile


def write_wheel(folder, name, version, files, *, tag="py3-none-any", requires=()):
    """`files` maps a path in the wheel to its text."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    members = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = f"{stem}.dist-info/RECORD"
    members[record] = "".join(f"{member},,\n" for member in [*members, record])
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in members.items():
            archive.writestr(member, text)
    return path


class ReleaseIndex:
    """Becomes the only index that pip's settings name."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", folder.as_uri())
        monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
        monkeypatch.setenv("UV_CACHE_DIR", str(folder.with_name("uv-cache")))

    def publish(self, name, version, files=None, **options):
        project = self.folder / name
        project.mkdir(exist_ok=True)
        wheel = write_wheel(project, name, version, files or {f"{name}.py": f"VERSION = {version!r}"}, **options)
        with (project / "index.html").open("a") as page:
            print(f'<a href="{wheel.name}">{wheel.name}</a>', file=page)
        return wheel
