import pytest
from tiny_project import BUILD_VARIABLES, TinyProject


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    return TinyProject.create(tmp_path_factory.mktemp("template"))


@pytest.fixture(autouse=True)
def _no_build_variables(monkeypatch):
    for name in BUILD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    """Shares the user's downloads and compilers, and nothing that was compiled."""
    monkeypatch.setenv("ENGINE_COMPILE_CACHE", str(tmp_path / "outputs"))
    return template.copy(tmp_path / "project")


@pytest.fixture
def clean_build(tmp_path_factory, monkeypatch):
    """The bytes of a build in another folder, from nothing compiled."""

    def build(project, **options):
        folder = tmp_path_factory.mktemp("clean")
        with monkeypatch.context() as patch:
            patch.setenv("ENGINE_COMPILE_CACHE", str(folder / "outputs"))
            return project.copy(folder / "project").build(**options).read_bytes()

    return build
