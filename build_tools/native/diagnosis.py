"""Saying why a compilation failed, where the compiler's own words would not."""

import re
from collections.abc import Mapping

from build_tools.audit.report import several
from build_tools.support.errors import how_to

_MISSING_HEADER = re.compile(
    r"fatal error: '?((?:ATen|c10|pybind11|torch(?!/csrc/stable|/headeronly))/\S+?|Python\.h)(?:: No such|' file not)"
)
_UNDEFINED = re.compile(r"undefined (?:reference to `|symbol: )(.+?)'?$", re.MULTILINE)
_TORCHS = re.compile(r"(?:.* )?(?:at|c10|caffe2|torch(?!::stable|::headeronly))::|(?:aoti_)?torch_")
# The stable headers have these types too, under the same names.
_SHARED = r"Half|BFloat16|Float\d\w+|ScalarType|DeviceType|complex"
_UNSTABLE_NAME = re.compile(
    rf"\b(?:(?:at|c10|torch)::(?!(?:stable|headeronly|{_SHARED})\b)[\w:]*\w|TORCH_(?:CHECK|LIBRARY)\w*|PYBIND11_MODULE)"
)


def explain_failure(output: str, files: Mapping[str, bytes], *, left_out_cuda: bool) -> str:
    """`output` is what the compilers said of these `files`."""
    undefined, headers = (sorted(set(each.findall(output))) for each in (_UNDEFINED, _MISSING_HEADER))
    uses = {name: place for name, place in _unstable_uses(files).items() if headers or f"{place}:" in output}
    outside = [f"{name} ({place})" for name, place in uses.items()]
    outside += [name for name in undefined if _TORCHS.match(name.partition("(")[0])]
    if outside or headers:
        found = [f"It {verb} {several(names)}." for verb, names in (("uses", outside), ("includes", headers)) if names]
        return (
            f"this code leaves torch's stable ABI, so one wheel cannot serve every torch. {' '.join(found)}\n"
            "Keep to the headers in torch/csrc/stable/ and torch/headeronly/. Or give the project a build of its own, "
            f"such as a setup.py with CUDAExtension, and make a wheel for each torch with {how_to('build_extension')}."
        )
    if any(name.startswith("torch::stable::Tensor::") for name in undefined):
        return "linking failed. Each file that uses a Tensor needs #include <torch/csrc/stable/tensor.h>."
    if undefined:
        cure = " If a .cu file does, name an architecture in --cuda-archs, or put the call under #ifdef USE_CUDA."
        return f"linking failed: no source of the library defines {several(undefined)}.{cure * left_out_cuda}"
    if re.search(r"error: .*(member of .torch::stable|torch::stable.* has no member)", output):
        return "compiling failed. If a later torch added what is missing above, raise the oldest in the dependencies."
    if missing := re.search(r"fatal error: '?(\S+?)(?:: No such|' file not)", output):
        return (
            f"compiling failed for lack of {missing[1]}. A library sees the top folders of its sources, its "
            "include-dirs and its wheels, less what git ignores. Name the header's folder in include-dirs."
        )
    return "compiling failed. The message above says where; fix that and build again."


def _unstable_uses(files: Mapping[str, bytes]) -> dict[str, str]:
    """Where each name first stands."""
    uses: dict[str, str] = {}
    for path, content in sorted(files.items()):
        if re.search(r"\.(c[cpxu+]+h?|h[hpx]*|inl)$", path):
            for number, line in enumerate(content.decode(errors="replace").split("\n"), 1):
                for name in _UNSTABLE_NAME.findall(line.partition("//")[0]):
                    uses.setdefault(name, f"{path}:{number}")
    return uses
