"""Sources that stand in for torch's libraries at link time, made from the declarations in its stable headers."""

import re
from collections.abc import Collection

_FUNCTION = re.compile(rb"\b((?:aoti_)?torch_\w+)\s*\(")
_CUDA_SECTION = re.compile(rb"(?s)#ifdef USE_CUDA\n.*?#endif // USE_CUDA")
_DECLARATION = re.compile(_FUNCTION.pattern + rb"([^;]*)\);")
_MOST_ARGUMENTS = 8
# Integers and pointers travel in the same places whatever their type, so one signature passes on any of them.
_FORWARDING = b"""#include <dlfcn.h>
#define FORWARD(name)                                                                      \\
  extern "C" long name(long a, long b, long c, long d, long e, long f, long g, long h) {   \\
    static const auto real = reinterpret_cast<decltype(&name)>(find(#name));               \\
    return real ? real(a, b, c, d, e, f, g, h) : 1; /* torch's code for a failure */       \\
  }
[[maybe_unused]] static void* find(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}
"""


def stand_in(headers: Collection[bytes]) -> bytes:
    """Defines the stable functions alone, so that the linker names any other symbol of torch's."""
    names = sorted({name for header in headers for name in _FUNCTION.findall(header)})
    return b"".join(b'extern "C" void %b() {}\n' % name for name in names)


def cuda_forwarders(headers: Collection[bytes]) -> bytes:
    """Finds each function of libtorch_cuda.so at its first call.

    A library that named that file could not load beside a CPU torch. One that did not would miss its symbols, which
    torch keeps out of the global scope.
    """
    names = {
        name
        for header in headers
        for section in _CUDA_SECTION.findall(header)
        for name, arguments in _DECLARATION.findall(re.sub(rb"//.*", b"", section))
        if arguments.count(b",") < _MOST_ARGUMENTS and not re.search(rb"\b(float|double) \w", arguments)
    }
    return _FORWARDING + b"".join(b"FORWARD(%b)\n" % name for name in sorted(names))
