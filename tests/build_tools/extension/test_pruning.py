"""A pruned file means what it did. The library here is a small one, of all that could go wrong with a large one."""

import re
import subprocess

import pytest
from doubts import DOUBTS, UNPRUNABLE
from sample_wheels import pinned_compiler

from build_tools.making.extension.shim.files import MARK
from build_tools.making.extension.shim.pruning.declarations import UnprunableError
from build_tools.making.extension.shim.pruning.unit import TextOrigin, pruned

SYSTEM = """\
namespace sys {
template <class T> struct hash { static constexpr int value = 0; };
template <class T> struct pair {};
template <class T> int hashed() { return hash<T>::value; }
template <class T> int swapped(T digit) { return swap(digit); }
struct Buffer { virtual int flush() { return 0; } int sync() { return flush(); } };
struct Device { virtual __attribute__((cold)) int open() { return 0; } int start() { return open(); } };
template <class T> int described(T thing) { return describe(thing); }
template <class T> struct Box { int fill() { return 0; } int filled() { return fill(); } };
template <class T> int boxed() { Box<T> box; return box.filled(); }
template <class T> constexpr bool borrows = false;
template <class T> int borrowed() { return borrows<T>; }
}
namespace sys::ranges {
template <class T> struct view {};
template <class T> int viewed(T) { return sizeof(view<T>); }
struct Range {};
}
using Range = sys::ranges::Range;
"""
LIBRARY = """\
#include "system.h"
#define LIBRARY_LEVEL 3
extern int registered;
namespace bind {
struct pair {};
template <class T> struct caster { static constexpr int value = 0; };
inline int unused_binding() { return 0; }
template <class T> inline int unused_forward(T);
template <class T> auto unused_adaptor(int (T::*method)()) -> int (T::*)() { return method; }
}
namespace core {
struct Tensor;
struct Scalar { Scalar(int) {} };
struct Base {};
struct Tensor : Base {
  char name[sizeof(Scalar) + 7];
  int (*rows)[3];
  int (*callback)(int);
 private:
  int unused_member() const { return '{'; }
 public:
  explicit operator bool() const { return true; }
  int later() const;
  friend int hidden(const Tensor&) { return 1; }
};
inline int Tensor::later() const { return sizeof(R"x(}")x") == 3; }
inline int pick(long) { return 0; }
inline int pick(int) { return 1; }
inline int swap(Tensor) { return 1; }
inline int operator+(const Tensor&, const Scalar&) { return 1; }
template <int N> struct If { using type = int; };
template <int N> inline typename If<N >= 4>::type compared() { return 1; }
inline int after_compared(int) { return 1; }
inline int after_compared(long) { return 0; }
struct Initialised { int a, b; Initialised() : a{1}, b(0) {} };
struct Stream : sys::Buffer { int flush() { return 1; } };
struct Registrar { Registrar(int step) { registered += step; } };
static Registrar registrar(1);
struct Holder { static inline Registrar inside{2}; };
enum Colour { red, green };
#pragma pack(push, 1)
struct Unused { int unused_field; };
struct Packed { char a; int b; };
#pragma pack(pop)
template <class T> struct trait { static constexpr int value = 0; };
inline int line() { return __builtin_LINE() == __LINE__; }
struct Later;
inline Later* later();
struct Later { int value() { return 1; } };
inline Later* later() { static Later one; return &one; }
struct Caller { virtual int call() { return 1; } };
}
template <> struct core::trait<int> { static constexpr int value = 1; };
template <> struct sys::hash<core::Tensor> { static constexpr int value = 1; };
template <class T> struct core::trait<sys::pair<T>> { static constexpr int value = 1; };
namespace bind { template <> struct caster<core::Tensor> { static constexpr int value = 1; }; }
namespace front {
using namespace core;
namespace nn::functional { inline int relu(Tensor) { return pick(0); } }
namespace optim { struct UnusedOptimiser { Tensor state; }; }
}
"""
TRUTHS = [
    "LIBRARY_LEVEL == 3",
    "bind::caster<core::Tensor>::value",
    "front::nn::functional::relu({})",
    "sizeof(front::Tensor) == 24 && sizeof(core::Packed) == 5",
    "bool(core::Tensor{}) && core::Tensor{}.later() && hidden(core::Tensor{}) && core::Tensor{} + 1",
    "sys::hashed<core::Tensor>() && sys::swapped(core::Tensor{}) && core::Stream{}.sync()",
    "core::compared<4>() && core::after_compared(0) && core::Initialised().a",
    "core::trait<int>::value && core::trait<sys::pair<int>>::value",
    "registered == 3 && core::green && core::line() && __builtin_LINE() == __LINE__",
    "core::later()->value() && core::Caller().call()",
]
PYTHON = """\
typedef struct _object {{ {fields} long ob_refcnt; }} PyObject;
typedef int digit;
extern "C" {{ int PyThing{version}(); }}
"""
ORIGINS = {"system.h": TextOrigin.SYSTEM, "library.h": TextOrigin.LIBRARY, "Python.h": TextOrigin.PYTHON}


def preprocessed(folder, source, library, python="", flags=()):
    for name, text in {"system.h": SYSTEM, "library.h": library, "Python.h": python, "own.cpp": source}.items():
        (folder / name).write_text(text)
    return subprocess.check_output([pinned_compiler(), "-E", "-nostdinc", *flags, "own.cpp"], cwd=folder, text=True)


def origin_of(path):
    return ORIGINS.get(path, TextOrigin.OWN)


def prune(folder, source, library=LIBRARY, python=""):
    return pruned([preprocessed(folder, source, library, python)], origin_of)[0]


def compiled(folder, text, *flags):
    (folder / "own.ii").write_text(text)
    subprocess.run(
        [pinned_compiler(), "-Wall", "-Wextra", "-Werror", *flags, "own.ii", "-o", "out"], cwd=folder, check=True
    )
    return folder / "out"


@pytest.mark.parametrize("truth", TRUTHS)
def test_what_was_true_of_a_library_stays_true_and_the_rest_goes(tmp_path, truth):
    text = prune(tmp_path, f'#include "library.h"\nint registered;\nint main() {{ return !({truth}); }}\n')
    assert "unused" not in text.lower()
    assert subprocess.call([compiled(tmp_path, text)]) == 0


@pytest.mark.parametrize("name", DOUBTS)
def test_what_compiles_without_a_declaration_but_means_something_else_keeps_it(tmp_path, name):
    text = prune(tmp_path, *DOUBTS[name].files)
    assert "unused" not in text
    assert subprocess.call([compiled(tmp_path, text, "-std=c++20", "-w", "-fno-rtti", "-nodefaultlibs", "-lc")]) == 0


def test_an_assertion_stays_with_the_class_that_it_guards(tmp_path):
    library = "struct Used {}; static_assert(sizeof(Used) == 1); struct Unused {}; static_assert(sizeof(Unused) == 1);"
    text = prune(tmp_path, '#include "library.h"\nUsed one;\n', library)
    assert re.findall(r"sizeof\((\w+)", text) == ["Used"]


def test_the_gpus_pass_keeps_a_launch_that_only_the_hosts_comes_to(tmp_path):
    library = "namespace core { template <class T> void kernel(); inline void launch() { kernel<int>(); } }"
    source = '#include "library.h"\n#ifndef __CUDA_ARCH__\nvoid f() { core::launch(); }\n#endif\n'
    host, gpu = (preprocessed(tmp_path, source, library, flags=flags) for flags in ((), ["-D__CUDA_ARCH__=900"]))
    assert "kernel<int>" not in pruned([gpu], origin_of)[0]
    assert "kernel<int>" in pruned([host, gpu], origin_of)[1]


def test_a_body_that_was_needed_after_all_shows_in_the_object(tmp_path):
    library = "namespace core { struct A { A(int) {} };\ninline int one(const A&) { return 1; } }"
    for call, is_needed in (("core::one(2)", True), ("sizeof(core::one(2))", False), ("core::one(core::A(2))", False)):
        text = prune(tmp_path, f'#include "library.h"\nint f() {{ return {call}; }}\n', library)
        assert (MARK.encode() in compiled(tmp_path, text, "-c", "-O2").read_bytes()) == is_needed


@pytest.mark.parametrize(
    ("use", "is_shared"), [("nullptr", True), ("one->ob_refcnt ? one : nullptr", False), ("new PyObject", False)]
)
def test_a_file_is_the_same_for_every_python_unless_it_looks_inside_an_object(tmp_path, use, is_shared):
    source = f'#include "system.h"\n#include "Python.h"\nPyObject* f(PyObject* one) {{ return {use}; }}\n'
    old, new = (prune(tmp_path, source, python=PYTHON.format(fields=f, version=len(f))) for f in ("", "int flags;\n"))
    assert (old == new) == is_shared
    compiled(tmp_path, new, "-c", "-Wno-unused")


@pytest.mark.parametrize("name", UNPRUNABLE)
def test_a_file_whose_needs_are_not_certain_is_refused(tmp_path, name):
    with pytest.raises(UnprunableError):
        prune(tmp_path, *UNPRUNABLE[name].files)
