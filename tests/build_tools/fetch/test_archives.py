import io
import stat
import sys
import tarfile
import zipfile
from contextlib import suppress

import pytest

from build_tools.fetch.archives import unpack_conda, untar, unzip
from build_tools.support.errors import ToolError


def conda_package(path, *members):
    """Each member is a name, or a name and the target of its link."""
    with tarfile.open(path, "w:bz2") as archive:
        for member in members:
            info = tarfile.TarInfo(member if isinstance(member, str) else member[0])
            if not isinstance(member, str):
                info.type, info.linkname = tarfile.SYMTYPE, member[1]
            archive.addfile(info, io.BytesIO())
    return path


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{folder}/escaped", "link"])
def test_a_zip_member_that_points_outside_is_refused(tmp_path, name):
    info = zipfile.ZipInfo(name.format(folder=tmp_path))
    info.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    with zipfile.ZipFile(tmp_path / "bad.whl", "w") as archive:
        archive.writestr("fine", "")
        archive.writestr(info, "../escaped")
    with pytest.raises(ToolError, match=r"bad\.whl has a member that points outside it"):
        unzip(tmp_path / "bad.whl", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.whl"]


def test_what_is_not_an_archive_is_named(tmp_path):
    for name, unpack in (("bad.whl", unzip), ("bad-1-0.conda", unpack_conda)):
        (tmp_path / name).write_text("<html>Sign in</html>")
        with pytest.raises(ToolError, match=name):
            unpack(tmp_path / name, tmp_path / "target")


@pytest.mark.parametrize("members", [["../../escaped"], ["{folder}/escaped"], [("link", "../.."), "link/escaped"]])
def test_a_conda_member_never_lands_outside(tmp_path, members):
    members = [member.format(folder=tmp_path) if isinstance(member, str) else member for member in members]
    (tmp_path / "prefix").mkdir()
    with suppress(ToolError):  # rattler refuses some of these, and confines the others.
        unpack_conda(conda_package(tmp_path / "bad-1-0.tar.bz2", *members), tmp_path / "prefix")
    assert not (tmp_path / "escaped").exists()


def test_conda_links_may_point_inside_only(tmp_path):
    prefix = tmp_path / "prefix"
    prefix.mkdir()
    unpack_conda(
        conda_package(tmp_path / "good-1-0.tar.bz2", "lib/a", ("bin/a", "../lib/a"), "info/index.json"), prefix
    )
    assert (prefix / "bin/a").resolve() == prefix / "lib/a"
    assert sorted(path.name for path in prefix.iterdir()) == ["bin", "lib"]
    with pytest.raises(ToolError, match=r"bad-1-0"):
        unpack_conda(conda_package(tmp_path / "bad-1-0.tar.bz2", ("bin/b", "../../outside")), prefix)


OLD_PYTHON = pytest.mark.skipif(sys.version_info >= (3, 12), reason="every release of this Python has filters")


@pytest.mark.parametrize("filters", [True, pytest.param(False, marks=OLD_PYTHON)])
def test_a_tar_file_stays_inside_also_where_python_has_no_filters(tmp_path, monkeypatch, filters):
    if not filters:
        monkeypatch.delattr(tarfile, "data_filter", raising=False)
    untar(conda_package(tmp_path / "good.tar", "a/file", ("link", "a/file")), tmp_path / "out")
    assert (tmp_path / "out/link").is_file()
    for member in ("../escaped", ("up", "../escaped")):
        with pytest.raises(ToolError, match="outside the destination"):
            untar(conda_package(tmp_path / "bad.tar", member), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()
