"""Reading from a C++ declaration's head what it declares.

This is no parser. It knows the shapes that libraries' headers use, and takes any other for one that must stay.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

NAME = re.compile(r"[A-Za-z_]\w*")
UNNAMED = "unnamed namespace"  # stands for its name

_BRACKETS = r"\([^()]*\)"
for _ in range(9):
    _BRACKETS = rf"\([^()]*(?:{_BRACKETS}[^()]*)*\)"
_ROUND, _ANGLED = re.compile(_BRACKETS), re.compile(r"<[^<>]*>")
_ATTRIBUTE = re.compile(
    rf"__(?:attribute__\s*{_BRACKETS}|asm__\s*{_BRACKETS}|extension__)|alignas\s*{_BRACKETS}|\[\[[^]]*\]\]"
)
_OPERATOR = re.compile(r"\boperator\b\s*(?:\(\s*\)|[-+*/%^&|~!=<>,]+|[^();]*)")
_NO_BRACKET = re.compile(r"->| [<>=!]= ")
_POINTER = re.compile(r"[^(<=]*\(\s*\*?\s*(\w+)\s*\)\s*\(")
# What a bracket after a name starts with, if it is surely a function's and if it surely is not.
_PARAMETERS = re.compile(
    r"\(\s*(?:\)|void\b|const\b|(?!new\b)[\w:]+(?:<.*>)?(?:\s+[*&]*\w|[*&]+\s+\w|\s*[*&]+\s*[,)]))"
)
_NO_PARAMETERS = re.compile(r'\(\s*(?:[-\d"*&{]|(?:new|true|false|nullptr)\b)')
_ALWAYS_EMITTED = re.compile(r"\b_*(?:used|retain|constructor|destructor|alias|ifunc|section)_*\b")
_ON_THE_GPU = re.compile(r"\(\(_*(?:device|constant|managed|shared)")
_MAY_VANISH = re.compile(r"\b(?:inline|__inline|__inline__|constexpr|consteval|template\s*<(?!\s*>))")
_TEMPLATE_PARAMETER = re.compile(r"[\w.>][\s.]+(\w+)\s*(?=[,>=])")
# In an initialiser, all but literals, arithmetic on those, and names that stand alone.
_MAY_RUN_CODE = re.compile(
    r"\b[A-Za-z_]\w*\b(?!::|\s*(?:[,})]|\Z))|(?:[-+*/%<>|^~!]|\w\s*&)\s*(?:::)?[A-Za-z_]|\)\s*[({]|\["
)
_RUNS_NO_CODE = re.compile(r"reinterpret_cast\s*<[^<>]*>|sizeof")

# These read an outline: a head with `()` for what was in round brackets, and `@` for what was in angled ones.
_OWNERS = r"((?:\w+\s*@?\s*::\s*)*)"
_TEMPLATE = r"(?:extern\s+template\s+|(?:template\s*@\s*)*(?:requires\b[^={]*?)?)"
_SCOPE = re.compile(r'(?:inline\s+)?namespace\b([\w\s:]*)|extern\s*"')
_CLASS = re.compile(
    rf"{_TEMPLATE}(?:typedef\s+)?(?:class|struct|union)\b\s*(?:::)?{_OWNERS}(\w*)\s*@?\s*(?:final\s*)?(?::(?!:)[^=]*)?"
)
_ENUM = re.compile(rf"(?:typedef\s+)?enum\b\s*(class\b|struct\b)?\s*{_OWNERS}(\w*)\s*(?::[\w\s:@]*)?")
_ALIAS = re.compile(rf"{_TEMPLATE}(?:using|namespace)\s+(\w+)\s*=")
_FRIEND = re.compile(rf"{_TEMPLATE}friend\s+(?:class|struct)\s+(?:::)?{_OWNERS}(\w+)\s*@?")
_USING = re.compile(r"using\s+(?!namespace|enum)[\w\s:]*::\s*(?!operator)(\w+)")
_NO_NAME = r"(?!_*(?:decltype|noexcept|explicit|requires|sizeof|alignof|typeof|__underlying_type|throw|asm)_*\b)"
_FUNCTION = re.compile(rf"(?<!\w){_OWNERS}(?:~\s*)?{_NO_NAME}(\w+)\s*@?\s*\(\)")
_UNCLEAR, _INSIDE_A_DECLARATOR = re.compile(r"[<>]|\btry\b"), re.compile(r"\[|(?<!:):(?!:)|\(\)\s*\(")
_VARIABLE = re.compile(rf'[\w\s:@*&()"]*?[\s@*&]{_OWNERS}(\w+)\s*@?\s*(?:\[[^]]*\]\s*)*')
_DECLARATOR = re.compile(r"(\w+)\s*(?:\[[^]]*\]\s*|\(\)\s*)*(?:,|$)")
_ENUMERATOR = re.compile(r"[{,]\s*(\w+)")
_BEFORE_AN_INITIALISER = re.compile(r"\)[^:]*:(?!:).*[\w@]\Z", re.DOTALL)
_BEFORE_REQUIREMENTS = re.compile(r"\brequires\Z|(?:\brequires|\band|\bor|[&|])\s*requires\s*\(\)\Z")
_SPECIALISATION = re.compile(
    r"template\s*<([^<>]*)>\s*(?:struct|class)\s+[\w:]+\s*<([^:]*(?:::[^:]*)*)>\s*(?:final\s*)?(?::(?!:).*)?", re.DOTALL
)
_TYPE = re.compile(r"\s*(?:const\s+)?((?:\w*::)*\w+)\s*@?[\s*&]*")
_REFERENCE = re.compile(r"\s*((?:\w*::)*\w+)\s*&\s*\w*\s*")
_STARTS_WITH_REFERENCE = re.compile(r"\(\s*const [\w:]+\s*&")
_IS_CONSTANT = re.compile(r"\b(?:constexpr|concept)\b")
_IS_LOCAL = re.compile(r"\b(?:static|inline|thread_local)\b|^const\b[^*&]*(?:\(|\Z)")  # so that a header may define it
_HAS_NO_CONSTRUCTOR = re.compile(
    r"(?:\s|template\s*@|std::|\b(?:static|inline|thread_local|const|unsigned|char|short|int|long|bool|float|double"
    r"|u?int\w+_t|s?size_t|Py_ssize_t|Py\w+Def|PyType_\w+)\b)+|[^(]*\*\s*(?:const\s*)?"
)


class Kind(Enum):
    SCOPE = auto()  # a namespace or `extern "C" { }`, or what brings names into one
    CLASS = auto()
    FUNCTION = auto()
    ALIAS = auto()
    USING = auto()  # of one name, in a namespace
    OBJECT = auto()  # a variable that may run code as the library loads
    ASSERTION = auto()  # or a stray semicolon
    OTHER = auto()


class Shape(NamedTuple):
    kind: Kind
    names: tuple[str, ...] = ()  # that a lookup finds it by. An operator has none, nor has `using namespace`.
    owners: tuple[str, ...] = ()  # as `Tensor` is in `Tensor::add`
    has_effect: bool = False  # It may matter though nothing names it.


MUST_STAY, _OBJECT = Shape(Kind.OTHER, has_effect=True), Shape(Kind.OBJECT, has_effect=True)


@cache
def outline_of(head: str) -> str:
    text = _ATTRIBUTE.sub(" ", head)
    if "operator" in text:
        text = _OPERATOR.sub("operator", text)
    text, count = _NO_BRACKET.sub(" ", _ROUND.sub("()", text)), text.count("<")
    while count:
        text, count = _ANGLED.subn("@", text)
    return text.strip()


def specialised_for(head: str) -> list[str]:
    """What the arguments of a class's specialisation name outright: `Layout`, of `template <> struct hash<Layout>`."""
    match = _SPECIALISATION.fullmatch(_ATTRIBUTE.sub(" ", head))
    arguments = (_TYPE.fullmatch(each) for each in outline_of(match[2]).split(",")) if match else ()
    return _types(head, arguments)


def bound_by_reference(head: str) -> list[str]:
    """The types of a function's parameters that are references without `const`, to which nothing converts."""
    return _types(head, map(_REFERENCE.fullmatch, _parameters(head)))


@cache
def parameter_types(head: str, only_first: bool) -> list[str]:
    """With `only_first`, that of the first parameter if it is a reference."""
    if only_first and not _STARTS_WITH_REFERENCE.search(head):
        return []
    return _types(head, map(_TYPE.match, _parameters(head)[: 1 if only_first else None]))


def _parameters(head: str) -> list[str]:
    brackets = _ROUND.search(_OPERATOR.sub("operator", _ATTRIBUTE.sub(" ", head)))
    return outline_of(brackets[0][1:-1]).split(",") if brackets else []


def _types(head: str, matches: Iterable[re.Match[str] | None]) -> list[str]:
    own = _TEMPLATE_PARAMETER.findall(head) if "template" in head else []
    return [match[1] for match in matches if match and match[1] not in own]


@cache
def opened_by(head: str, is_member: bool) -> Shape | None:
    """The namespace or function whose body the brace after `head` opens, if it opens one."""
    outline = outline_of(head)
    if scope := _SCOPE.fullmatch(outline):
        names = [name for name in NAME.findall(scope[1] or "") if name != "inline"]
        return Shape(Kind.SCOPE, tuple(names or [UNNAMED] * (scope[1] is not None)))
    if "()" not in outline or "=" in outline or _CLASS.fullmatch(outline) or _ENUM.fullmatch(outline):
        return None
    if is_before_an_initialiser(head) or _BEFORE_REQUIREMENTS.search(outline):
        return None
    return _function(head) if is_member or _MAY_VANISH.search(head) else MUST_STAY


def is_before_an_initialiser(head: str) -> bool:
    """As `Point() : x` is."""
    return bool(_BEFORE_AN_INITIALISER.search(outline_of(head)))


@cache
def ended_by_semicolon(head: str, body: str, tail: str, is_member: bool) -> Shape:
    """`body` is what its first braces hold, with them."""
    outline = outline_of(head)
    is_typedef = outline.startswith("typedef")
    aliases = tuple(_DECLARATOR.findall(outline_of(tail) if body else outline)) if is_typedef else ()
    has_variables = bool(tail.strip() and outline_of(tail)) and not is_typedef
    if (body or not is_typedef) and (match := _CLASS.fullmatch(outline)):
        names = (*filter(None, [match[2]]), *aliases)
        return Shape(Kind.CLASS, names, tuple(NAME.findall(match[1])), has_variables or not names)
    if (body or not is_typedef) and (match := _ENUM.fullmatch(outline)):
        values = [] if match[1] else _ENUMERATOR.findall(body)
        return Shape(Kind.OTHER, (*filter(None, [match[3]]), *values, *aliases), (), has_variables)
    if is_typedef:
        pointer = _POINTER.match(_ATTRIBUTE.sub(" ", head))
        is_simple = not body and not re.search(r"\(\)\s*[(\[]", outline)
        return Shape(Kind.ALIAS, (pointer[1],) if pointer else aliases * is_simple)
    if not body and (match := _ALIAS.match(outline)):
        return Shape(Kind.SCOPE if outline.startswith("namespace") else Kind.ALIAS, (match[1],))
    if re.match(r"using\b", outline):
        match = None if is_member else _USING.fullmatch(outline)
        return Shape(Kind.USING, (match[1],)) if match else Shape(Kind.SCOPE)
    if match := _FRIEND.fullmatch(outline):
        return Shape(Kind.OTHER, (match[2],), tuple(NAME.findall(match[1])))
    if outline.startswith("static_assert") or not (head + body).strip():
        return MUST_STAY if is_member else Shape(Kind.ASSERTION)
    if re.match(r"template\b\s*[^@\s]|\Z", outline):  # an explicit instantiation, or assembler
        return MUST_STAY
    declared, equals, value = outline.partition("=")
    only_declares = declared.startswith("extern") and not (equals or body)
    if only_declares and (pointer := _POINTER.match(_ATTRIBUTE.sub(" ", head))):
        return Shape(Kind.OTHER, (pointer[1],))
    if not body and value.strip() in ("", "0", "default", "delete") and _FUNCTION.search(declared):
        return _declared_function(head, is_member)
    if only_declares and not (_ON_THE_GPU.search(head) or _is_always_emitted(head)):
        names = tuple(_DECLARATOR.findall(declared.replace("@", "")))
        return MUST_STAY if "()" in declared else Shape(Kind.OTHER, names)
    return _variable(head, body, tail, is_member)


def _function(head: str) -> Shape:
    outline = outline_of(head)
    match = _FUNCTION.search(outline)
    # Brackets stand in much else: `char text[size()]`, `int bits : width()`, `int (*rows)[3]`.
    if not match or _UNCLEAR.search(outline) or _INSIDE_A_DECLARATOR.search(outline, 0, match.start()):
        return MUST_STAY
    if outline[match.end() :].lstrip().startswith(("(", "[")):
        return MUST_STAY
    names = () if match[2] == "operator" else (match[2],)
    return Shape(Kind.FUNCTION, names, tuple(NAME.findall(match[1])), _is_always_emitted(head))


def _declared_function(head: str, is_member: bool) -> Shape:
    """Or what looks like one, as `static Registry registry(name);` does."""
    outline, bare = outline_of(head), _OPERATOR.sub("operator", _ATTRIBUTE.sub(" ", head))
    shape, brackets = MUST_STAY if "," in outline else _function(head), _ROUND.findall(bare)[-1:]
    if not brackets or not outline.endswith("()") or re.search(r"\b(?:noexcept|throw|requires)\b", outline):
        return shape
    if _NO_PARAMETERS.match(brackets[0]):
        return MUST_STAY if is_member else _OBJECT
    # Only a variable is defined outside its class without a body.
    may_be_variable = _IS_LOCAL.search(outline) or (shape.owners and is_template(head))
    if is_member or not may_be_variable or _PARAMETERS.match(brackets[0]) or re.search(r"\bvoid\s+\w", outline):
        return shape
    first = re.split(r"[,.)]", brackets[0][1:])[0].strip()
    return shape if re.search(rf"\b(?:typename|class)[\s.]+{re.escape(first)}\s*[,>=]", head) else _OBJECT


def _variable(head: str, body: str, tail: str, is_member: bool) -> Shape:
    declared, equals, value = outline_of(head).partition("=")
    if is_member and not {"static", "inline"}.issubset(declared.split()):
        return MUST_STAY
    if not (match := _VARIABLE.fullmatch(declared)):
        return _OBJECT if is_member else MUST_STAY
    is_constant = _IS_CONSTANT.search(declared)
    if not is_constant:
        initialiser = _RUNS_NO_CODE.sub("", (head.partition("=")[2] if equals else "") + body + tail)
        if _MAY_RUN_CODE.search(initialiser) or not _HAS_NO_CONSTRUCTOR.fullmatch(declared, 0, match.start(1)):
            return _OBJECT
    # What follows braces may be further declarations, if those were a function's that was not known for one.
    if is_member or tail.strip() or "," in value or _ON_THE_GPU.search(head) or _is_always_emitted(head):
        return MUST_STAY
    has_no_symbol = is_constant or is_template(head) or (_IS_LOCAL.search(declared) and not match[1])
    return Shape(Kind.OTHER, (match[2],), tuple(NAME.findall(match[1])), not has_no_symbol)


def is_template(head: str) -> bool:
    return bool(re.match(r"(?:template\s*<\s*>\s*)*template\s*<(?!\s*>)", head))


def _is_always_emitted(head: str) -> bool:
    return any(map(_ALWAYS_EMITTED.search, _ATTRIBUTE.findall(head)))
