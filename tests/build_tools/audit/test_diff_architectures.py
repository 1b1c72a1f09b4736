from sample_wheels import make_wheel

from build_tools.shipping.reproduce.compare import compare


def test_lost_gpu_code_is_named(tmp_path, cuda_library, library):
    first = make_wheel(tmp_path / "first", {"k.so": cuda_library.read_bytes()})
    found = compare(first, make_wheel(tmp_path / "second", {"k.so": library}))
    lost = [each.first for each in found if each.kind == "architecture"]
    assert lost == [["8.0", "8.6", "9.0a"], ["9.0"]]
