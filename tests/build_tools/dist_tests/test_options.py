import pytest
from release_index import write_wheel

from build_tools.__main__ import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dist_tests --wheel missing.whl", "missing or damaged"),
        ("dist_tests --wheel .", "missing or damaged"),
        ("dist_tests --wheel other-1-py3-none-any.whl", "not named as a wheel of pinion-engine"),
        ("dist_tests --current-env --image test", "not allowed with"),
        ("compat --python 3.x", "not a Python version"),
        ("compat --torch latest", "oldest or newest"),
        ("bisect torch==2 --good 1 --bad 2 -- true", "not a package name"),
        ("bisect torch --good one --bad 2 -- true", "not a version"),
        ("bisect torch --good 1 --bad 2", "COMMAND"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_wheel(tmp_path, "other", "1", {})
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err
