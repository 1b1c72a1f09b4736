import pytest
from packaging.requirements import Requirement

from build_tools.fetch.wheelhouse import applies_to


@pytest.mark.parametrize(
    ("marker", "wanted"),
    [("< '3.11.5'", True), (">= '3.11.5'", True), ("< '3.11'", False), (">= '3.12'", False)],
)
def test_a_wheelhouse_serves_every_patch_release_of_its_python(marker, wanted):
    assert applies_to(Requirement(f"package; python_full_version {marker}"), "3.11") is wanted
