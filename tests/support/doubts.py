"""Small libraries with a declaration that no word of the program names, and that decides what it means all the same."""

from typing import NamedTuple

_COMMON = """\
#ifndef INCLUDED
#define INCLUDED
#include "system.h"
extern int registered;
inline int enrol() { return ++registered; }
struct Registrar { Registrar(int step = 1) { registered += step; } };
namespace other { inline void unused() {} }
"""


class Doubt(NamedTuple):
    library: str
    truth: str = "registered"
    own: str = ""

    @property
    def files(self):
        source = f'#include "library.h"\nint registered;\n{self.own}\nint main() {{ return !({self.truth}); }}\n'
        return source, f"{_COMMON}{self.library}\n#endif\n"


_TRAIT = "template <class T> struct trait { enum { value = 0 }; };"
_YES = "{ enum { value = 1 }; };"
_PICK = "inline int pick(long) { return 0; }"
_THING = "namespace core { struct Thing {}; }"

DOUBTS = {
    # Specialisations
    "for an enumerator that a class is named as": Doubt(
        "namespace other { struct Half {}; }"
        "namespace core { enum class Type { Half }; template <Type> struct trait { enum { value }; };"
        f"template <> struct trait<Type::Half> {_YES} }}",
        "core::trait<core::Type{}>::value",
    ),
    "for a constant that a class is named as": Doubt(
        "namespace other { struct Wide {}; } namespace core { constexpr int Wide = 8;"
        f"template <int> struct trait {{ enum {{ value }}; }}; template <> struct trait<Wide> {_YES} }}",
        "core::trait<8>::value",
    ),
    "for a member type that a class is named as": Doubt(
        f"namespace core {{ struct Index {{}}; struct Table {{ using Index = int; }}; {_TRAIT}"
        f"template <> struct trait<Table::Index> {_YES} }}",
        "core::trait<int>::value",
    ),
    "through a namespace's alias": Doubt(
        f"namespace bind {{ {_TRAIT} }} namespace py = bind; template <> struct py::trait<int> {_YES}",
        "bind::trait<int>::value",
    ),
    "through an inline namespace": Doubt(
        f"namespace core {{ inline namespace v1 {{ {_TRAIT} }} }} template <> struct core::v1::trait<int> {_YES}",
        "core::trait<int>::value",
    ),
    "in a nested namespace of the system": Doubt(
        "namespace sys::ranges { template <> struct view<Range> { char two[2]; }; }", "viewed(Range{}) == 2"
    ),
    "of a member of the system's": Doubt(
        f"{_THING} template <> inline int sys::Box<core::Thing>::fill() {{ return 1; }}", "sys::boxed<core::Thing>()"
    ),
    "of a variable of the system's": Doubt(
        f"{_THING} template <> constexpr bool sys::borrows<core::Thing> = true;", "sys::borrowed<core::Thing>()"
    ),
    # Overloads
    "brought in by a using-declaration": Doubt(
        f"{_THING} namespace base {{ inline int pick(core::Thing) {{ return 1; }} }}"
        "namespace core { using base::pick; }"
        "namespace front { inline int pick(...) { return 0; } inline int run() { return pick(core::Thing{}); } }",
        "front::run()",
    ),
    "a hidden friend that the system calls": Doubt(
        "namespace core { struct Thing { friend int describe(Thing) { return 1; } };"
        "template <class T> int describe(T) { return 0; } }",
        "sys::described(core::Thing{})",
    ),
    "in an inline namespace opened again": Doubt(
        f"namespace core {{ inline namespace v1 {{ {_PICK} }}"
        "namespace v1 { inline int pick(int) { return 1; } } }",
        "core::pick(0)",
    ),
    "in a namespace opened with an attribute": Doubt(
        "namespace core { inline int pick(int) { return 1; } }",
        "run()",
        f'{_PICK} extern "C" int run(); namespace [[]] core {{ extern "C" int run() {{ return pick(0); }} }}',
    ),
    "with requirements": Doubt(
        f"namespace core {{ {_PICK}"
        "template <class T> requires (sizeof(T) > 1) || requires { T::rare(); } int pick(T) { return 1; } }",
        "core::pick(0)",
    ),
    "with requirements that take parameters": Doubt(
        "namespace core { struct Thing {}; inline int operator+(Thing, long) { return 1; }"
        "template <class T> int operator+(T t, int) requires requires(T t) { t.rare(); } { return 0; } }",
        "core::Thing{} + 0",
    ),
    "after a comparison in a template's head": Doubt(
        f"namespace core {{ {_PICK} template <class T, bool = sizeof(T) < 3> int pick(T a) {{ return a > -1; }}"
        "inline int next() { return 0; } }",
        "core::pick(0)",
    ),
    "an operator whose parameter a class is named as": Doubt(
        "namespace other { struct Stream {}; } namespace core { template <class> concept Any = true; struct Thing {};"
        "inline int operator<<(long, Thing) { return 0; }"
        "template <Any Stream> int operator<<(Stream& out, Thing) { return 1; } }",
        "registered << core::Thing{}",
    ),
    "an override of the system's function": Doubt(
        "namespace core { struct Disk : sys::Device { int open() { return 1; } }; }", "core::Disk{}.start()"
    ),
    # What runs as the library loads
    "an initialiser in braces": Doubt("static const int done{enrol()};"),
    "an initialiser of an array": Doubt("static int done[] = {enrol()};"),
    "an initialiser without a call": Doubt("static int done = ++registered;"),
    "an initialiser of a pointer": Doubt("static void* done(enrol() ? nullptr : nullptr);"),
    "a constructor of a type that ends as a plain one": Doubt("using registrar_t = Registrar; static registrar_t one;"),
    "a constructor in an unnamed namespace": Doubt("constexpr int step = 1; namespace { Registrar one(step); }"),
    "a constructor given a product": Doubt("constexpr int step = 1; static Registrar one(step * step);"),
    "a specialised member": Doubt(
        "template <class T> struct Table { static int done; }; template <> inline int Table<int>::done = enrol();"
    ),
    "a member made by a lambda": Doubt(
        "struct Table { static inline int done = [] { if constexpr (true) return enrol(); }(); };"
    ),
    "an attribute of today": Doubt("[[gnu::constructor]] inline void wake() { enrol(); }"),
    "an attribute after another": Doubt(
        '__attribute__((visibility("hidden"), constructor)) inline void go() { enrol(); }'
    ),
    "an attribute of an earlier declaration": Doubt(
        "inline void wake() __attribute__((constructor)); inline void wake() { enrol(); }"
    ),
    "an attribute of a member": Doubt("struct Table { __attribute__((constructor)) static void wake() { enrol(); } };"),
    # Symbols and layout
    "assembler": Doubt(
        '__asm__(".pushsection .data; .globl mark; mark: .byte 1; .popsection");',
        "mark != nullptr",
        'extern "C" __attribute__((weak)) char mark[];',
    ),
    "a friend that is declared outside its class": Doubt(
        "namespace core { int answer(); struct Host { friend int answer() { return 1; } }; }", "core::answer()"
    ),
    "a member in brackets": Doubt("struct Table { unsigned (*rows); };", "sizeof(Table) == sizeof(void*)"),
    "a member beside a function": Doubt("struct Table { long rows, count(); };", "sizeof(Table) == sizeof(long)"),
    # Pragmas
    "a pragma for a symbol": Doubt(
        'extern "C" void absent();\n#pragma weak absent\ninline void idle() {}\n',
        "!*(void* volatile*)&at",
        "auto at = absent;",
    ),
    "a pragma in a library's string": Doubt(
        'inline const char* kernel() { return R"(\n#pragma pack(1)\n)"; }',
        "sizeof(Mine) == 8",
        "struct Mine { char a; int b; };",
    ),
    "pragmas in the project's string": Doubt(
        "", 'sizeof(R"(\n#pragma GCC diagnostic push\n#pragma GCC diagnostic pop\n)") == 57'
    ),
    "pragmas before a line of the project": Doubt(
        "", "__builtin_LINE() == __LINE__", "int a;\n#pragma GCC diagnostic push\n#pragma GCC diagnostic pop"
    ),
}

_USER = "inline int idle() { return Table<int>::done; }"
UNPRUNABLE = {
    "an open brace": Doubt("namespace open {"),
    "a header inside a library's class": Doubt('struct Whole {\n#include "system.h"\n};'),
    "a library inside the project's function": Doubt("#else\nenrol();", own='void wake() {\n#include "library.h"\n}'),
    "a template's inline member that runs": Doubt(
        f"template <class T> struct Table {{ static inline int done = enrol(); }}; {_USER}"
    ),
    "a template's member that runs": Doubt(
        "template <class T> struct Table { static int done; };"
        f"template <class T> int Table<T>::done = enrol(); {_USER}"
    ),
    "a template's member with arguments": Doubt(
        "template <class T> struct Table { static int done; };"
        f"template <class T> int Table<T>::done(enrol()); {_USER}"
    ),
    "a class that is instantiated for other files": Doubt(
        "template <class T> struct Table { int rows() { return 1; } };", own="template struct Table<int>;"
    ),
}
