"""Which of the libraries' declarations a file needs. There are two steps, and neither can change what it means.

- A declaration goes only if no lookup can find it: the text that stays does not mention it, or a namespace or class
  around it. Operators, virtual functions and data stay with their namespace or class, and specialisations with their
  template. So every name resolves, and every overload is chosen, as before.
- A function that stays, and that nothing seems to call, loses its body. That is a guess, and the compiler checks it.

What acts though nothing names it stays, as a variable with a constructor does.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from build_tools.making.extension.shim.pruning import mentions, shapes
from build_tools.making.extension.shim.pruning.declarations import Declaration, Reader, UnprunableError
from build_tools.making.extension.shim.pruning.shapes import NAME, UNNAMED, Kind

# Or by the language itself, with no word for it in the text.
_CALLED_BY_THE_SYSTEM = {
    *("begin", "end", "rbegin", "rend", "data", "size", "empty", "get", "swap", "insert", "push_back", "push_front"),
    *("allocate", "deallocate", "construct", "destroy", "max_size", "lock", "try_lock", "unlock", "min", "max"),
    *("await_transform", "get_return_object_on_allocation_failure"),
}
# The compiler reads these bodies to learn a type or a constant, or for the GPU, which leaves no symbol to look for.
_BODY_MATTERS = re.compile(r"\b(?:constexpr|consteval|auto|__attribute__\s*\(\(_*(?:device|global))")
_VIRTUAL = re.compile(r"\b(?:virtual|override|final)\b")
_MAY_ACT = re.compile(r"static\s+(?:\w+\s+){0,2}inline|inline\s+(?:\w+\s+){0,2}static|structor_*\b|used_*\b")
_FRIEND_WITH_A_BODY = re.compile(r"friend\s[^;{(]*?(\w+)\s*\([^;{]*\{")
_INSTANTIATED = re.compile(r"template\s+(?:class|struct|union)\b([^<;]*)")
# torch holds pointers to Python's objects, whose layout differs by version. Only these look inside one.
_INSIDE_AN_OBJECT = (".ob_base", ".ob_refcnt", ".ob_type")
_WHOLE_OBJECT = re.compile(r"PyObject\b(?!\s*(?:const\s*)?[*&])")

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

    It has all that `earlier` has, which is of another pass over the same file.
    Beside what texts mention, a closure notes `=X` when it reaches a class X, and `=(namespaces)X`.
    """

    def __init__(
        self, code: str, own: str, system: str, is_python: Callable[[Declaration], bool], earlier: "Needs | None"
    ) -> None:
        self._code, self._is_python, self.reader = code, is_python, Reader(code)
        self._inlined = set[tuple[str, str]]()
        self.declarations = list(self._outside_classes(self.reader.outermost))
        seeds = mentions.of_a_project(own) | mentions.of_the_system(system)
        seeds |= {f"{name}::" for _, name in self._inlined} | {f".{name}" for name in _CALLED_BY_THE_SYSTEM}
        seeds.update(_INSIDE_AN_OBJECT if _WHOLE_OBJECT.search(own) else ())
        self._shared = mentions.namespaces_opened(system)
        self._index(seeds)
        # Other files count on every member of a class that this one instantiates.
        if self._classes.intersection(NAME.findall(" ".join(_INSTANTIATED.findall(own)))):
            raise UnprunableError

        called, kept = (earlier._called.mentions, earlier._kept.mentions) if earlier else (set[str](), set[str]())
        self._called: _Closure = _Closure(seeds | called, self._if_called)
        self._kept: _Closure = _Closure(seeds | kept | mentions.members_used(system), self._if_kept)
        for each in self.declarations:
            kind, names, _, has_effect = each.shape
            # Without `static` to tell by, this may be a variable with arguments.
            is_unclear = UNNAMED in each.namespaces and kind is Kind.FUNCTION and not each.body
            if names[:1] in (("_object",), ("PyObject",)) and is_python(each):
                self._kept.add(each, (), _INSIDE_AN_OBJECT)
            elif kind is Kind.ALIAS and is_python(each) and _are_common_words(names):
                self._kept.add(each, (), [f"*::{name}" for name in names])
            elif kind is Kind.ASSERTION:  # One on classes in use may guard their layout against the project's flags.
                if classes := self._only_classes.intersection(NAME.findall(self._head(each))):
                    self._kept.add(
                        each, [*(f"{name}::" for name in each.namespaces), *(f"={name}" for name in classes)]
                    )
            elif self._acts(each) or has_effect or is_unclear:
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
                inline = [UNNAMED, *NAME.findall(shapes.outline_of(self._head(each)).partition("inline")[2])]
                path = ("", *each.namespaces, *each.shape.names)[len(each.namespaces) :]
                self._inlined.update((outer, inner) for outer, inner in pairwise(path) if inner in inline)
                yield from self._outside_classes(self.reader.members(each))
            else:
                yield each

    def _index(self, seeds: set[str]) -> None:
        """What each name outside classes may stand for."""
        of_kind, named = defaultdict(list), defaultdict[Kind, set[str]](set)
        for each in self.declarations:
            of_kind[each.shape.kind].append(each)
            named[each.shape.kind].update(() if each.shape.owners else each.shape.names)
        self._homes = {(each.namespaces, name) for each in of_kind[Kind.CLASS] for name in each.shape.names}
        self._classes = {name for _, name in self._homes}
        of_the_system = {name[1:] for name in seeds if name[0] == "!"}
        namespaces = {"", *named[Kind.SCOPE]}.union(*{each.namespaces for each in self.declarations})
        others = named[Kind.ALIAS] | named[Kind.OTHER]
        self._functions = named[Kind.FUNCTION] | of_the_system
        self._only_classes = self._classes - others - namespaces - self._functions
        self._only_namespaces = namespaces - others - self._classes
        self._only_declared = {(each.namespaces, each.shape.names) for each in of_kind[Kind.FUNCTION] if not each.body}
        definitions = (each for each in reversed(of_kind[Kind.CLASS]) if each.body)
        self._defined_at = {name: each.start for each in definitions for name in each.shape.names}
        scopes = ((each.namespaces, self._head(each)) for each in of_kind[Kind.SCOPE])
        self._qualifiers = mentions.qualifiers(scopes, self._inlined)

    def _add(self, each: Declaration) -> None:
        """With what must be mentioned before it is kept, and before it is taken for called."""
        (kind, names, owners, _), namespaces = each.shape, each.namespaces
        # Any other owner may be known by another name, or be the system's.
        owner = [*filter(None, (self._having(each, name) for name in owners))][:1]
        around = [f"{name}::" for name in namespaces] + owner
        if kind is Kind.CLASS:  # It may define a function that is declared outside it.
            for name in _FRIEND_WITH_A_BODY.findall(self._code, each.start, each.end):
                for closure in (self._kept, self._called) if (namespaces, (name,)) in self._only_declared else ():
                    closure.add(each, around, (name, f"!{name}"))
        around = around + [f"={name}" for name in self._served(each)]

        is_shared = not namespaces or namespaces[0] in self._shared
        if kind is Kind.SCOPE:
            found_by = called_by = [f"{name}::" for name in names]
        elif owners:
            called_by = [f".{name}" for name in names]
            found_by = called_by + [f"!{name}" for name in names if kind is Kind.CLASS or not owner]
        elif is_shared or kind is Kind.FUNCTION or (kind is Kind.USING and names[0] in self._functions):
            found_by = [*names, *(f"!{name}" for name in names)]
            called_by = found_by if is_shared or _CALLED_BY_THE_SYSTEM.issuperset(names) else list(names)
        else:
            found_by = called_by = [f"{at}::{name}" for name in names for at in self._qualifiers(namespaces[-1])]
        self._kept.add(each, around, found_by)

        if kind is Kind.FUNCTION and not owners:
            # Of the many operators, and the many functions of one name such as toString, few are for a class in use.
            types = (path.rpartition(":")[2] for path in shapes.parameter_types(self._head(each), bool(names)))
            classes = [self._having(each, name) or f".{name}" for name in types if name in self._classes]
            self._called.add(each, around + classes * bool(names), called_by or classes)
        elif kind is not Kind.CLASS or each.body:
            self._called.add(each, around, called_by if owner or not owners else found_by)

    def _served(self, each: Declaration) -> Iterator[str]:
        """A specialisation for a class, or an operator on a reference to it, serves only a text that has that class."""
        kind, names, owners, _ = each.shape
        if kind is Kind.CLASS or (kind is Kind.FUNCTION and not names and not owners):
            served = shapes.specialised_for if kind is Kind.CLASS else shapes.bound_by_reference
            for *outer, name in (path.split("::") for path in served(self._head(each))):
                if name in self._only_classes and self._only_namespaces.issuperset(outer):
                    yield name

    def _add_members(self, closure: _Closure, outer: Declaration) -> None:
        for each in self.reader.members(outer):
            kind, names, owners, has_effect = each.shape
            head = self._head(each) if kind is Kind.FUNCTION else ""
            # There is nothing to call of a pure one without naming it.
            is_virtual = _VIRTUAL.search(head) and not (closure is self._called and re.search(r"=\s*0\s*;", head))
            found_by = [f"{sign}{name}" for name in names for sign in (".!" if "friend" in head else ".")]
            is_unconditional = is_virtual or has_effect or self._acts(each)
            closure.add(each, [f".{name}" for name in owners], () if is_unconditional else found_by)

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
        (kind, names, _, has_effect), head = each.shape, self._head(each)
        # To declare one function looks for no other.
        if kind is Kind.FUNCTION and names and not has_effect and "friend" not in head:
            head = head.replace(f" {names[0]}(", f" .{names[0]}(", 1).replace(f"::{names[0]}(", f"::.{names[0]}(", 1)
        rest = self._code[each.body[0 if with_body else 1] : each.end] if each.body else ""
        reached = {f"={home}{name}" for name in names for home in ("", each.namespaces) if kind is not Kind.FUNCTION}
        if self._is_python(each):
            return reached | mentions.of_a_project(f"{head} {rest}")
        return reached | mentions.of_a_library(f"{head} {rest}", each.namespaces, each.owners)

    def _having(self, each: Declaration, name: str) -> str:
        """What a closure has noted once it has the class that `each` calls so. Empty if that may be no class."""
        if (each.namespaces, name) in self._homes and not each.owners[:-1]:
            return f"={each.namespaces}{name}"
        return f"={name}" if name in self._only_classes else ""

    def _acts(self, each: Declaration) -> bool:
        """Whether it is or holds code that runs as the library loads, or that is emitted though nothing calls it."""
        if each.shape.kind is Kind.CLASS:
            members = self.reader.members(each) if _MAY_ACT.search(self._code, each.start, each.end) else []
            acts = any(list(map(self._acts, members)))
        else:
            acts = each.shape.has_effect and each.shape.kind in (Kind.OBJECT, Kind.FUNCTION)
        if acts and shapes.is_template(self._head(each)):  # Even a body that nothing calls may instantiate it.
            raise UnprunableError
        return acts

    def _head(self, each: Declaration) -> str:
        return self._code[each.start : each.head_end]


def _are_common_words(names: Sequence[str]) -> bool:
    """As Python's types `digit` and `getter` are, which other headers use for variables.

    Only the project and Python itself keep such a type. A library that needs one beyond those then fails to compile.
    """
    return bool(names) and not any("Py" in name for name in names)
