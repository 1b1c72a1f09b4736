import json
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
from release_index import ReleaseIndex
from small_torch import extension_library, steady_wheel, torch_files

from build_tools.__main__ import main
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix
from build_tools.making.extension.packages import choose_python
from build_tools.shipping.index.update import update_index
from build_tools.support.files import walk

ANSWER = "import ctypes, torch\nanswer = ctypes.CDLL(__path__[0] + '/_C.so').answer\n"


def _conda(prefix):
    store = Store()
    shutil.copytree(conda_prefix(store, "python", choose_python("3.12", store)), prefix, symlinks=True)


_MAKERS = {
    "venv": lambda folder: venv.create(folder, symlinks=True),
    "uv": lambda folder: subprocess.run([sys.executable, "-m", "uv", "venv", "-p", sys.executable, folder], check=True),
    "conda": _conda,
}


class Place:
    """An environment with no pip, a public index, and a private one."""

    def __init__(self, folder, monkeypatch, capsys, kind):
        _MAKERS[kind](folder / "an env")
        self.folder, self._capsys = folder, capsys
        self.public, self.private = ReleaseIndex(folder / "public", monkeypatch), folder / "our wheels"
        self.python = folder / "an env/bin/python"
        self.site = next(folder.glob("an env/lib/*/site-packages")).resolve()
        self.use_torch("2.13.0+cpu")

    def use_torch(self, version, cuda=None):
        for old in self.site.glob("torch-*.dist-info/*"):
            old.unlink()
        self.put(steady_wheel(self.folder, "torch", version, torch_files(version, cuda), "Requires-Dist: pinned==1"))

    def wheel(self, name, version, *requires, library=None, files=None, **options):
        module = name.replace("-", "_")
        files = {f"{module}/__init__.py": ANSWER, f"{module}/_C.so": library or extension_library()} | (files or {})
        fields = (f"Requires-Dist: {each}" for each in requires)
        return steady_wheel(self.folder / "made", name, version, files, *fields, **{"tag": "py3-none-any"} | options)

    def put(self, wheel, **notes):
        """Install it as another installer would, with these further files in its .dist-info."""
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)
        for name, note in notes.items():
            path = self.site / "{}-{}.dist-info".format(*wheel.name.split("-")) / name.replace("_json", ".json")
            path.write_text(note if isinstance(note, str) else json.dumps(note))

    def serve(self, *wheels):
        update_index(self.private, wheels)

    def verb(self, *words, status=0):
        self._capsys.readouterr()
        found = main(list(map(str, words)))
        said = self._capsys.readouterr()
        assert found == status, said
        return said

    def install(self, *specs, status=0, index=None):
        before = self.files()
        said = self.verb(
            "install", *specs, "--into", self.python, "--index", index or self.private.as_uri(), status=status
        )
        assert not status or self.files() == before
        return said.err if status else said.out.split()

    def check(self, status):
        report = json.loads(self.verb("check_env", self.python, "--json", status=status).out)
        return {each["name"]: each for each in report["extensions"]}

    def files(self):
        root = self.python.parents[1]
        return {path: path.is_symlink() or path.read_bytes() for path in walk(root)}, set(self.site.iterdir())

    def run(self, code):
        return subprocess.run([self.python, "-Bc", code], capture_output=True, text=True)


@pytest.fixture
def place(tmp_path, monkeypatch, capsys, request):
    return Place(tmp_path, monkeypatch, capsys, getattr(request, "param", "venv"))
