import pytest

from build_tools.errors import UsageError
from build_tools.native.architectures import gencode_flags, parse_architectures


@pytest.mark.parametrize(
    "text",
    ["8.0 9.0 12.0", "12.0,8.0, 9.0,", "8.0;9.0a;12.0+PTX", "sm_80 SM_90a compute_120", " 80\t90 90 120\r\n"],
)
def test_every_usual_spelling_gives_one_sorted_list(text):
    assert parse_architectures(text) == ("8.0", "9.0", "12.0")


@pytest.mark.parametrize("text", ["", " ; ", "9", "9.0.1", "Hopper", "none 9.0", "10.0a", "9.0;$(id)", "12"])
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="architecture"):
        parse_architectures(text)


def test_an_old_gpu_is_refused_with_the_reason():
    with pytest.raises(UsageError, match=r"8\.0 or later"):
        parse_architectures("7.5 8.0")


def test_hopper_gets_its_specific_code_and_plain_ptx():
    assert gencode_flags(["9.0"]) == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]
