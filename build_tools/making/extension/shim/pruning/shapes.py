"""Reading from a C++ declaration's head what it declares.

This is no parser. It knows the shapes that libraries' headers use, and takes any other for one that must stay.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

NAME = re.compile(r"[A-Za-z_]\w*")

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
_PARAMETERS = re.compile(r"\(\s*(?:\)|void\b|const\b|[\w:]+(?:<.*>)?[\s*&]+\w)")
_ALWAYS_EMITTED = re.compile(r"__attribute__\s*\(\([^()]*\b_*(?:used|constructor|destructor|alias|ifunc|section)_*\b")
_MAY_VANISH = re.compile(r"\b(?:inline|__inline|__inline__|constexpr|consteval|template\s*<(?!\s*>))")

# These read an outline: a head with `()` for what was in round brackets, and `@` for what was in angled ones.
_OWNERS = r"((?:\w+\s*@?\s*::\s*)*)"
_TEMPLATE = r"(?:extern\s+template\s+|(?:template\s*@\s*)*)"
_SCOPE = re.compile(r'(?:inline\s+namespace\b.*|namespace\b([\w\s:]*)|extern\s*")')
_CLASS = re.compile(
    rf"{_TEMPLATE}(?:typedef\s+)?(?:class|struct|union)\b\s*(?:::)?{_OWNERS}(\w*)\s*@?\s*(?:final\s*)?(?::(?!:)[^=]*)?"
)
_ENUM = re.compile(rf"(?:typedef\s+)?enum\b\s*(class\b|struct\b)?\s*{_OWNERS}(\w*)\s*(?::[\w\s:@]*)?")
_ALIAS = re.compile(rf"{_TEMPLATE}(?:using|namespace)\s+(\w+)\s*=")
_FRIEND = re.compile(rf"{_TEMPLATE}friend\s+(?:class|struct)\s+(?:::)?{_OWNERS}(\w+)\s*@?")
_USING = re.compile(r"using\s+(?!namespace|enum)[\w\s:]*::\s*(?!operator)(\w+)")
_NO_NAME = r"(?!(?:decltype|noexcept|explicit|requires|sizeof|alignof|typeof|__typeof__|throw)\b)"
_FUNCTION = re.compile(rf"(?<!\w){_OWNERS}(?:~\s*)?{_NO_NAME}(\w+)\s*@?\s*\(\)")
_UNCLEAR, _INSIDE_A_DECLARATOR = re.compile(r"[<>]|\btry\b|\(\)\s*[(\[]"), re.compile(r"\[|(?<!:):(?!:)")
_VARIABLE = re.compile(rf'[\w\s:@*&()"]*?[\s@*&]{_OWNERS}(\w+)\s*@?\s*(?:\[[^]]*\]\s*)*')
_DECLARATOR = re.compile(r"(\w+)\s*(?:\[[^]]*\]\s*|\(\)\s*)*(?:,|$)")
_ENUMERATOR = re.compile(r"[{,]\s*(\w+)")
_BEFORE_AN_INITIALISER = re.compile(r"\)[^:]*:(?!:).*[\w@]\Z", re.DOTALL)
_SPECIALISATION = re.compile(
    r"template\s*<([^<>]*)>\s*(?:struct|class)\s+[\w:]+\s*<([^:]*(?:::[^:]*)*)>\s*(?:final\s*)?(?::(?!:).*)?", re.DOTALL
)
_TYPE = re.compile(r"\s*(?:const\s+)?(?:\w*::)*(\w+)\s*@?[\s*&]*")
_REFERENCE = re.compile(r"\s*(?:\w*::)*(\w+)\s*&\s*\w*\s*")
_STARTS_WITH_REFERENCE = re.compile(r"\(\s*const [\w:]+\s*&")
_IS_CONSTANT = re.compile(r"\b(?:constexpr|concept|template)\b")
# Of a type with no constructor, and with no symbol that another file could name.
_IS_PLAIN = re.compile(
    r"(?=static|const|inline const)"
    r"(?:\s|\b(?:static|inline|const|unsigned|char|int|long|bool|float|double|\w+_t|Py\w+)\b|std::array@|std::|\*)+\w+\W*"
)


class Kind(Enum):
    SCOPE = auto()  # a namespace or `extern "C" { }`, or what brings names into one
    CLASS = auto()
    FUNCTION = auto()
    ALIAS = auto()
    OTHER = auto()


class Shape(NamedTuple):
    kind: Kind
    names: tuple[str, ...] = ()  # that a lookup finds it by. An operator has none, nor has `using namespace`.
    owners: tuple[str, ...] = ()  # as `Tensor` is in `Tensor::add`
    has_effect: bool = False  # It may matter though nothing names it.


MUST_STAY, NO_EFFECT = Shape(Kind.OTHER, has_effect=True), Shape(Kind.OTHER, ("no name",))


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
    return [each[1] for each in arguments if each and match and each[1] not in NAME.findall(match[1])]


def bound_by_reference(head: str) -> list[str]:
    """The types of a function's parameters that are references without `const`, to which nothing converts."""
    return _types(head, map(_REFERENCE.fullmatch, _parameters(head)))


@cache
def parameter_types(head: str, only_first: bool) -> list[str]:
    """Their names. With `only_first`, that of the first parameter if it is a reference."""
    if only_first and not _STARTS_WITH_REFERENCE.search(head):
        return []
    return _types(head, map(_TYPE.match, _parameters(head)[: 1 if only_first else None]))


def _parameters(head: str) -> list[str]:
    brackets = _ROUND.search(_OPERATOR.sub("operator", _ATTRIBUTE.sub(" ", head)))
    return outline_of(brackets[0][1:-1]).split(",") if brackets else []


def _types(head: str, matches: Iterable[re.Match[str] | None]) -> list[str]:
    own = re.findall(r"\b(?:typename|class)[\s.]+(\w+)", head)  # a template's
    return [match[1] for match in matches if match and match[1] not in own]


@cache
def opened_by(head: str, is_member: bool) -> Shape | None:
    """The namespace or function whose body the brace after `head` opens, if it opens one."""
    outline = outline_of(head)
    if scope := _SCOPE.fullmatch(outline):
        return Shape(Kind.SCOPE, tuple(NAME.findall(re.sub(r"inline\s+\w+", "", scope[1] or ""))))
    if "()" not in outline or "=" in outline or _CLASS.fullmatch(outline) or _BEFORE_AN_INITIALISER.search(outline):
        return None
    if _ENUM.fullmatch(outline):
        return None
    return _function(head) if is_member or _MAY_VANISH.search(head) else MUST_STAY


@cache
def ended_by_semicolon(head: str, body: str, tail: str, is_member: bool) -> Shape:
    """`body` is what its first braces hold, with them. Of all but an enum, the braces alone will do."""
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
        return Shape(Kind.OTHER, (match[1],)) if match else Shape(Kind.SCOPE)
    if match := _FRIEND.fullmatch(outline):
        return Shape(Kind.OTHER, (match[2],), tuple(NAME.findall(match[1])))
    if re.match(r"static_assert\b|\Z", outline):
        return MUST_STAY if is_member else NO_EFFECT
    # What follows braces may be further declarations, if those were a function's that was not known for one.
    return MUST_STAY if tail.strip() else _function_or_variable(head, bool(body), is_member)


def _function(head: str) -> Shape:
    outline = outline_of(head)
    match = _FUNCTION.search(outline)
    # Brackets stand in much else: `char text[size()]`, `int bits : width()`, `int (*rows)[3]`.
    if not match or _UNCLEAR.search(outline) or _INSIDE_A_DECLARATOR.search(outline, 0, match.start()):
        return MUST_STAY
    names = () if match[2] == "operator" else (match[2],)
    return Shape(Kind.FUNCTION, names, tuple(NAME.findall(match[1])), bool(_ALWAYS_EMITTED.search(head)))


def _function_or_variable(head: str, has_braces: bool, is_member: bool) -> Shape:
    declared, equals, value = outline_of(head).partition("=")
    only_declares = declared.startswith("extern") and not (equals or has_braces)
    if re.match(r"template\b\s*[^@\s]", declared):  # an explicit instantiation
        return MUST_STAY
    if only_declares and (pointer := _POINTER.match(_ATTRIBUTE.sub(" ", head))):
        return Shape(Kind.OTHER, (pointer[1],))
    if not has_braces and value.strip() in ("", "0", "default", "delete") and _FUNCTION.search(declared):
        # `static Registry registry(name);` is a variable.
        may_be_variable = not is_member and re.match(r"(?:static|inline|const)\b[^*&(]*\(", declared)
        if may_be_variable and not _PARAMETERS.match(_ROUND.findall(_ATTRIBUTE.sub(" ", head))[-1]):
            return MUST_STAY
        return _function(head)
    if is_member or _ALWAYS_EMITTED.search(head) or re.search(r"\(\(_*(?:device|constant|managed|shared)", head):
        return MUST_STAY
    if match := _VARIABLE.fullmatch(declared):
        is_inert = (
            only_declares or _IS_CONSTANT.search(declared) or (_IS_PLAIN.fullmatch(declared) and "()" not in value)
        )
        return Shape(Kind.OTHER, (match[2],), tuple(NAME.findall(match[1])), not is_inert)
    if only_declares and "()" not in declared:
        return Shape(Kind.OTHER, tuple(_DECLARATOR.findall(declared)))
    return MUST_STAY
