"""An extension whose files would each mean something else, or nothing, with lighter headers in place of torch's."""

SETUP = """\
import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

modules = [CUDAExtension("traps", sorted(glob.glob("*.cu")))]
setup(name="traps", version="1", ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
SOURCES = {
    "own_bindings.cu": """\
#include <torch/extension.h>
template <class T> __global__ void twice(T* x) { x[threadIdx.x] *= 2; }
torch::Tensor doubled(torch::Tensor x) {
  if (!x.is_cuda()) return x * 2;
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "", [&] { twice<<<1, x.numel()>>>(x.data_ptr<scalar_t>()); });
  return x;
}
void bind_more(pybind11::module_&);
int level();
torch::Tensor soft(torch::Tensor);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  bind_more(m.def("doubled", &doubled).def("level", &level).def("soft", &soft));
}
""",
    "own_pybind11.cu": """\
#include <pybind11/pybind11.h>
#include <torch/extension.h>
void bind_more(pybind11::module_& m) { m.def("negated", [](at::Tensor x) { return -x; }); }
""",
    "tests_a_macro.cu": """\
#include <torch/extension.h>
#if defined(PYBIND11_MODULE) && defined(TORCH_MODULE) && defined(Py_PYTHON_H)
constexpr int kLevel = 2;
#else
constexpr int kLevel = 1;
#endif
__global__ void fill(int* out) { *out = kLevel; }
int level() { return kLevel; }
""",
    "functional.cu": """\
#include <torch/extension.h>
namespace F = torch::nn::functional;
torch::Tensor soft(torch::Tensor x) { return F::softmax(x, F::SoftmaxFuncOptions(0)); }
""",
}
USE = """\
import traps
print(traps.level(), *(f(torch.ones(2)).tolist() for f in (traps.doubled, traps.negated, traps.soft)))
"""
RESULT = "2 [2.0, 2.0] [-1.0, -1.0] [0.5, 0.5]\n"
