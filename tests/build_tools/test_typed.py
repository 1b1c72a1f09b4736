import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from checkout import ROOT
from msgspec import Meta

from build_tools.support.errors import UsageError
from build_tools.support.typed import NewerFormatError, Table, read_json, read_toml


class Step(Table, frozen=True):
    depends_on: tuple[Annotated[str, Meta(pattern="^[a-z]+$", description="a step's name")], ...]
    size: Literal["small", "large"] = "small"
    minutes: int | None = None

    def __post_init__(self):
        if self.size == "large" and not self.minutes:
            raise ValueError("a large step needs minutes")


class Steps(Table, frozen=True):
    steps: dict[str, Step]


@dataclass(frozen=True)
class Stored:
    names: list[str]


def test_a_table_is_read_as_an_editor_saved_it(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbf[steps.a]\r\ndepends-on = ["b"]\r\n')
    assert read_toml(tmp_path / "a.toml", Steps) == Steps({"a": Step(("b",))})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depends_on = []", "steps.a has the unknown key 'depends_on'. Did you mean 'depends-on'?"),
        ("colour = 1", "steps.a has the unknown key 'colour'. Choose from: depends-on, size, minutes."),
        ("", "steps.a lacks the key 'depends-on'."),
        ('depends-on = "b"', "steps.a.depends-on must be a list, and is 'b'."),
        ('depends-on = ["b", "C"]', "steps.a.depends-on[1] must be a step's name, and is 'C'."),
        ('depends-on = []\nsize = "lage"', "steps.a.size cannot be 'lage'. Did you mean 'large'?"),
        ('depends-on = []\nminutes = "3"', "steps.a.minutes must be a whole number, and is '3'."),
        ('depends-on = []\nsize = "large"', "steps.a: a large step needs minutes."),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cure(tmp_path, text, message):
    (path := tmp_path / "a.toml").write_text(f"[steps.a]\n{text}")
    with pytest.raises(UsageError) as raised:
        read_toml(path, Steps, "Mend it.")
    assert str(raised.value) == f"{path} is not valid: {message} Mend it."


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ('{"format_version": 2}', NewerFormatError, "format version 2"),
        ('{"format_version": 1, "names": [1]}', UsageError, r"names\[0\] must be a text"),
        ("[" * 100_000, UsageError, "damaged"),
        ("[]", UsageError, "must be a table"),
    ],
    ids=["newer", "mistyped", "nested", "list"],
)
def test_stored_json_that_is_newer_or_damaged_is_refused(tmp_path, text, error, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(error, match=message):
        read_json(tmp_path / "a.json", Stored, "Make it again.", format_version=1)


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("noxfile", "msgspec"),
        ("build_tools.__main__, build_tools.automation.verbs.bot", "msgspec packaging filelock"),
        ("build_tools.__main__, build_tools.automation.verbs.dist_tests", "docker elftools requests"),
    ],
)
def test_what_runs_outside_the_locked_environments_needs_few_libraries(module, absent):
    script = f"import sys, {module}; sys.exit(' '.join(sys.modules.keys() & {absent.split()}) or 0)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
