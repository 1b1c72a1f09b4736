"""Which of the libraries' declarations a file needs. There are two steps, and neither can change what it means.

- A declaration goes only if no lookup can find it: the text that stays does not mention it, or a namespace or class
  around it. Operators, virtual functions and data stay with their namespace or class, and specialisations with their
  template. So every name resolves, and every overload is chosen, as before.
- A function that stays, and that nothing seems to call, loses its body. That is a guess, and the compiler checks it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from build_tools.making.extension.shim.pruning import mentions, shapes
from build_tools.making.extension.shim.pruning.declarations import Declaration, Reader
from build_tools.making.extension.shim.pruning.shapes import Kind

_CALLED_BY_THE_SYSTEM = {
    *("begin", "end", "rbegin", "rend", "data", "size", "empty", "get", "swap", "insert", "push_back", "push_front"),
    *("allocate", "deallocate", "construct", "destroy", "max_size", "lock", "try_lock", "unlock", "min", "max"),
}
# The compiler reads these bodies to learn a type or a constant, or for the GPU, which leaves no symbol to look for.
_BODY_MATTERS = re.compile(r"\b(?:constexpr|consteval|auto|__attribute__\s*\(\(_*(?:device|global))")
_VIRTUAL = re.compile(r"\b(?:virtual|override|final)\b")
_STATIC_INLINE = re.compile(r"(?:static\s+(?:const\s+)?inline|inline\s+(?:const\s+)?static)\b")
# torch holds pointers to Python's objects, whose layout differs by version. Only these look inside one.
_INSIDE_AN_OBJECT = (".ob_base", ".ob_refcnt", ".ob_type")

_Condition = tuple[Declaration, Sequence[str], Sequence[str]]


class _Closure:
    """The declarations that some mentions lead to. `visit` gives the mentions that each brings with it."""

    def __init__(self, mentioned: set[str], visit: Callable[[Declaration], set[str]]) -> None:
        self.mentions, self.reached = mentioned, set[Declaration]()
        self._visit, self._agenda = visit, list[_Condition]()
        self._waiting: dict[str, list[_Condition]] = defaultdict(list)

    def add(self, declaration: Declaration, all_of: Sequence[str] = (), one_of: Sequence[str] = ()) -> None:
        self._agenda.append((declaration, all_of, one_of))

    def settle(self) -> None:
        while self._agenda:
            declaration, all_of, one_of = condition = self._agenda.pop()
            if declaration in self.reached:
                continue
            is_unnamed = one_of and self.mentions.isdisjoint(one_of)
            if missing := one_of if is_unnamed else [name for name in all_of if name not in self.mentions][:1]:
                for name in missing:
                    self._waiting[name].append(condition)
                continue
            self.reached.add(declaration)
            for name in self._visit(declaration) - self.mentions:
                self.mentions.add(name)
                self._agenda += self._waiting.pop(name, ())


class Needs:
    """`code` is the libraries' text, as a Reader takes it. `own` and `system` are the rest of the file.

    Beside what texts mention, a closure notes `=X` when it reaches a class X, and `=(namespaces)X`.
    """

    def __init__(self, code: str, own: str, system: str, is_python: Callable[[Declaration], bool]) -> None:
        self._code, self._is_python, self.reader = code, is_python, Reader(code)
        self.declarations = list(self._outside_classes(self.reader.outermost))
        of_kind = defaultdict(list)
        for each in self.declarations:
            of_kind[each.shape.kind].append(each)
        seeds = mentions.of_a_project(own) | mentions.of_the_system(system)
        self._homes = {(each.namespaces, name) for each in of_kind[Kind.CLASS] for name in each.shape.names}
        self._classes = {name for _, name in self._homes}
        others = {name for each in of_kind[Kind.ALIAS] for name in each.shape.names}
        others.update(*{each.namespaces for each in self.declarations})
        self._only_classes = {name for name in self._classes - others if f"!{name}" not in seeds}
        definitions = (each for each in reversed(of_kind[Kind.CLASS]) if each.body)
        self._defined_at = {name: each.start for each in definitions for name in each.shape.names}
        self._shared = mentions.namespaces_opened(system)
        self._qualifiers = mentions.qualifiers((each.namespaces, self._head(each)) for each in of_kind[Kind.SCOPE])

        self._called = _Closure(seeds | {f".{name}" for name in _CALLED_BY_THE_SYSTEM}, self._if_called)
        self._kept = _Closure(seeds | mentions.members_used(system), self._if_kept)
        for each in self.declarations:
            if each.shape.names[:1] in (("_object",), ("PyObject",)) and is_python(each):
                self._kept.add(each, (), _INSIDE_AN_OBJECT)
            elif each.shape.kind is Kind.ALIAS and is_python(each) and _are_common_words(each.shape.names):
                self._kept.add(each, (), [f"*::{name}" for name in each.shape.names])
            elif each.shape.has_effect or self._has_effect_inside(each):
                self._called.add(each)
                self._kept.add(each)
            else:
                self._add(each)
        self._called.settle()
        self._kept.settle()

    def is_kept(self, each: Declaration) -> bool:
        return each in self._kept.reached

    def is_named(self, namespace: Declaration) -> bool:
        names = namespace.shape.names
        return bool(names) and all(f"{name}::" in self._kept.mentions for name in namespace.namespaces + names)

    def is_idle(self, each: Declaration) -> bool:
        """Whether it is a function that can do without its body."""
        is_uncalled = each.shape.kind is Kind.FUNCTION and each.body and each not in self._called.reached
        return bool(is_uncalled) and not _BODY_MATTERS.search(self._code, each.start, each.head_end)

    def _outside_classes(self, declarations: Iterable[Declaration]) -> Iterator[Declaration]:
        for each in declarations:
            if each.shape.kind is Kind.SCOPE and each.body:
                yield from self._outside_classes(self.reader.members(each))
            else:
                yield each

    def _add(self, each: Declaration) -> None:
        """With what must be mentioned before it is kept, and before it is taken for called."""
        kind, names, owners, _ = each.shape
        namespaces = each.namespaces
        if owners and owners[0] in self._shared and not namespaces:  # as in `template <> struct std::hash<Layout>`
            namespaces, owners = owners[:1], owners[1:]
        around = [f"{name}::" for name in namespaces] + [self._having(each, name) for name in owners]
        # A specialisation for a class, or an operator on a reference to it, serves only a text that has that class.
        if kind is Kind.CLASS or (kind is Kind.FUNCTION and not names):
            served = shapes.specialised_for if kind is Kind.CLASS else shapes.bound_by_reference
            around += [f"={name}" for name in served(self._head(each)) if name in self._only_classes]

        is_shared = not namespaces or namespaces[0] in self._shared
        if owners or kind is Kind.SCOPE:
            found_by = called_by = [f".{name}" if owners else f"{name}::" for name in names]
            found_by = [*found_by, *(f"!{name}" for name in names if owners and kind is Kind.CLASS)]
        elif is_shared or kind is Kind.FUNCTION:
            found_by = [*names, *(f"!{name}" for name in names)]
            called_by = found_by if is_shared or _CALLED_BY_THE_SYSTEM.issuperset(names) else list(names)
        else:
            found_by = called_by = [f"{at}::{name}" for name in names for at in self._qualifiers(namespaces[-1])]
        self._kept.add(each, around, found_by)

        if kind is Kind.FUNCTION and not owners:
            # Of the many operators, and the many functions of one name such as toString, few are for a class in use.
            types = shapes.parameter_types(self._head(each), only_first=bool(names))
            classes = [self._having(each, name) for name in types if name in self._classes]
            self._called.add(each, around + classes * bool(names), called_by or classes)
        elif kind is not Kind.CLASS or each.body:
            self._called.add(each, around, called_by)

    def _add_members(self, closure: _Closure, outer: Declaration) -> None:
        for each in self.reader.members(outer):
            kind, names, owners, has_effect = each.shape
            is_virtual = kind is Kind.FUNCTION and bool(_VIRTUAL.search(head := self._head(each)))
            if is_virtual and closure is self._called and re.search(r"=\s*0\s*;", head):
                is_virtual = False  # There is nothing to call without naming it.
            is_unconditional = is_virtual or has_effect or self._has_effect_inside(each)
            closure.add(each, [f".{name}" for name in owners], [f".{name}" for name in names if not is_unconditional])

    def _if_called(self, each: Declaration) -> set[str]:
        self._add_members(self._called, each)
        found = self._mentions_of(each, with_body=each.shape.kind is not Kind.CLASS)
        if each.shape.kind is not Kind.FUNCTION or "template" in self._head(each):
            return found
        # A function that stands before a class is defined only passes it on.
        return {
            name for name in found if "::" not in name or self._defined_at.get(name.rpartition(":")[2], 0) <= each.start
        }

    def _if_kept(self, each: Declaration) -> set[str]:
        self._add_members(self._kept, each)
        return self._mentions_of(each, with_body=each.shape.kind is not Kind.CLASS and not self.is_idle(each))

    def _mentions_of(self, each: Declaration, with_body: bool) -> set[str]:
        (kind, names, _, _), head = each.shape, self._head(each)
        if kind is Kind.FUNCTION and names and "friend" not in head:  # To declare one function looks for no other.
            head = head.replace(f" {names[0]}(", f" .{names[0]}(", 1).replace(f"::{names[0]}(", f"::.{names[0]}(", 1)
        rest = self._code[each.body[0 if with_body else 1] : each.end] if each.body else ""
        reached = {f"={home}{name}" for name in names for home in ("", each.namespaces) if kind is not Kind.FUNCTION}
        if self._is_python(each):
            return reached | mentions.of_a_project(f"{head} {rest}")
        return reached | mentions.of_a_library(f"{head} {rest}", each.namespaces, each.owners)

    def _having(self, each: Declaration, name: str) -> str:
        """What a closure has noted once it has the class that `each` calls so."""
        if (each.namespaces, name) in self._homes and not each.owners[:-1]:
            return f"={each.namespaces}{name}"
        return f"={name}" if name in self._only_classes else f".{name}"

    def _has_effect_inside(self, each: Declaration) -> bool:
        """As an inline variable has, whose initialiser runs when the library is loaded."""
        if each.shape.kind is not Kind.CLASS or not _STATIC_INLINE.search(self._code, each.start, each.end):
            return False
        members = self.reader.members(each)
        heads = (self._head(member) for member in members if member.shape.kind is Kind.OTHER)
        has_one = any(_STATIC_INLINE.search(head) and "constexpr" not in head for head in heads)
        return has_one or any(map(self._has_effect_inside, members))

    def _head(self, each: Declaration) -> str:
        return self._code[each.start : each.head_end]


def _are_common_words(names: Sequence[str]) -> bool:
    """As Python's types `digit` and `getter` are, which other headers use for variables.

    Only the project and Python itself keep such a type. A library that needs one beyond those then fails to compile.
    """
    return bool(names) and not any("Py" in name for name in names)
