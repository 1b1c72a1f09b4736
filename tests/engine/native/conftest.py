import platform

import pytest
import torch

from engine.native import loader, ops

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
ARM = platform.machine() == "aarch64"
BASE_ISAS = ["portable", *(["neon"] if ARM else ["avx2", "avx512"])]
EXTENSIONS = ["neon_dot"] if ARM else ["avx2_vnni", "avx512_vnni", "avx512_bf16", "amx"]


def _prepare(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    loader.load(device)
    return device


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        loader.load("cpu")
        isas = [name for name in torch.ops.pinion.supported_cpu_isas().split() if name in BASE_ISAS]
        metafunc.parametrize("device", [*isas, CUDA], indirect=True)


@pytest.fixture
def device(request):
    """Each path through the kernels in turn: every instruction set of this CPU, then CUDA."""
    if request.param == "cuda":
        yield _prepare("cuda")
        return
    before = ops.cpu_isa()
    torch.ops.pinion.select_cpu_isa(request.param)
    yield "cpu"
    torch.ops.pinion.select_cpu_isa(before)


@pytest.fixture(params=["cpu", CUDA])
def device_type(request):
    return _prepare(request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    # Only the CPU's generator, which `torch.manual_seed` would take far longer to reach.
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=BASE_ISAS)
def isa(request):
    """Each instruction set in turn, for the operators that only the CPU has."""
    yield from _selected(request.param)


@pytest.fixture(params=[*BASE_ISAS, *EXTENSIONS])
def product_isa(request):
    """Like `isa`, and the extensions that bring only products."""
    yield from _selected(request.param)


def _selected(name):
    before = ops.cpu_isa()
    if name not in torch.ops.pinion.supported_cpu_isas().split():
        pytest.skip(f"this CPU has no {name}")
    torch.ops.pinion.select_cpu_isa(name)
    yield name
    torch.ops.pinion.select_cpu_isa(before)
