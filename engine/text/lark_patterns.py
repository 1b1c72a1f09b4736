"""A Lark grammar as one regular expression, which is how it can hold the text inside a JSON string.

Its terminals could not be escaped one by one: llguidance's lexer never goes back, and all escapes begin alike.
"""

import graphlib
import json
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from engine.common.structured_outputs import MAX_GRAMMAR_CHARACTERS

_TEXT, _NAME = r'"(?:\\.|[^"\\\n])*"', r"[A-Za-z_](?:\w|-(?!>))*"
_TOKEN = re.compile(
    rf"""\s | (?://|\#)[^\n]* | ->\s*{_NAME}
    | [?!]?(?P<rule>{_NAME})(?:\.-?\d+)?[ \t]*:
    | %import\s+common(?:\.(?P<one>\w+)(?:[ \t]*->\s*(?P<alias>\w+))? | \s*\((?P<several>[\w\s,]+)\))
    | (?P<ignore>%ignore) | (?P<name>{_NAME})
    | (?P<first>{_TEXT})\s*\.\.\s*(?P<last>{_TEXT}) | (?P<text>{_TEXT})(?P<fold>i\b)?
    | /(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imsux]*)
    | ~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))? | (?P<sign>[][()|?*+] | \{{\d+(?:,\d*)?\}})
    | (?P<other>[^\n]{{1,40}})""",
    re.VERBOSE,
)
_COMMON = r"""
    DIGIT: /[0-9]/  HEXDIGIT: /[0-9a-fA-F]/  INT: DIGIT+  DECIMAL: INT "." INT? | "." INT  _EXP: /[eE]/ SIGNED_INT
    FLOAT: INT _EXP | DECIMAL _EXP?  NUMBER: FLOAT | INT
    SIGNED_INT: /[+-]?/ INT  SIGNED_FLOAT: /[+-]?/ FLOAT  SIGNED_NUMBER: /[+-]?/ NUMBER
    LCASE_LETTER: /[a-z]/  UCASE_LETTER: /[A-Z]/  LETTER: /[A-Za-z]/  WORD: LETTER+  CNAME: /[A-Za-z_][A-Za-z0-9_]*/
    WS_INLINE: /[ \t]+/  WS: /[ \t\f\r\n]+/  CR: "\r"  LF: "\n"  NEWLINE: (CR? LF)+  ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
    SH_COMMENT: /#.*/  CPP_COMMENT: /\/\/.*/  SQL_COMMENT: /--.*/  C_COMMENT: /\/\*([^*]|\*+[^*\/])*\*+\//
"""
_ESCAPE_OR_CLASS = r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]?"
_SIGNS, _IGNORED = {"[": "(", "]": ")?"}, "%IGNORE"
# Of all rules together, each spelled out.
_MOST_CHARACTERS = 16 * MAX_GRAMMAR_CHARACTERS


class _Reference(NamedTuple):
    name: str


_SKIP = (_Reference(_IGNORED), "*")


def as_pattern(grammar: str) -> str:
    """A ValueError says, as part of a sentence, why there is none."""
    rules = _rules(grammar)
    rules["%start"] = [*(_SKIP if _IGNORED in rules else ()), _Reference("start")]
    patterns = _spelled_out(rules)
    if len(patterns["%start"]) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"spelled out, it has over {MAX_GRAMMAR_CHARACTERS} characters")
    return patterns["%start"]


def as_group(regex: str) -> str:
    """Without its anchors, since all of a text must match it anyway."""
    _check_brackets(re.sub(_ESCAPE_OR_CLASS, "", regex), "a regex")
    return "(" + re.sub(rf"({_ESCAPE_OR_CLASS})|(?:\A|(?<=\|))\^|\$(?=\||\Z)", r"\1", regex) + ")"


def _check_brackets(parts: Iterable[object], owner: str) -> None:
    depths = [0, *accumulate((each == "(") - (each in (")", ")?")) for each in parts)]
    if min(depths) < 0 or depths[-1]:
        raise ValueError(f"the brackets of {owner} do not match")


def _rules(grammar: str) -> dict[str, list[str | _Reference]]:
    rules: dict[str, list[str | _Reference]] = {}
    tokens, rule = [each for each in _TOKEN.finditer(grammar) if each.lastgroup], ""
    skipped = _SKIP if any(each["ignore"] for each in tokens) else ()
    for token in tokens:
        if token["ignore"]:
            rules[rule := _IGNORED] = [*rules[_IGNORED], "|"] if _IGNORED in rules else []
        elif token["rule"]:
            if (rule := token["rule"]) in rules:
                raise ValueError(f"it defines {rule} twice")
            rules[rule] = []
        elif imported := token["one"] or token["several"]:
            for name in re.findall(r"\w+", imported):
                if name not in _COMMON_PATTERNS:
                    raise ValueError(f"common has no {name}")
                rules[token["alias"] or name], rule = [_COMMON_PATTERNS[name]], ""
        elif token["other"] or not rule:
            raise ValueError(f"it cannot be read from {token[0]!r} on")
        elif token["sign"] or token["least"]:
            count = f"{{{token['least']},{token['most'] or token['least']}}}"
            rules[rule].append(_SIGNS.get(token["sign"], token["sign"]) or count)
        else:
            # What is ignored may follow each terminal of a rule, and lies inside none.
            ends_terminal = not rule.isupper() and (token["name"] or "A").isupper()
            rules[rule] += ["(", _atom(token), *skipped * ends_terminal, ")"]
    return rules


def _atom(token: re.Match[str]) -> str | _Reference:
    if token["name"]:
        return _Reference(token["name"])
    if token["regex"]:
        return f"(?{token['flags']}:{as_group(token['regex'])})"
    if token["first"]:
        return f"[{_literal(token['first'])}-{_literal(token['last'])}]"
    return f"(?i:{_literal(token['text'])})" if token["fold"] else _literal(token["text"])


def _literal(quoted: str) -> str:
    as_json = re.sub(r"\\(.)", lambda escape: {"x": r"\u00", "'": "'"}.get(escape[1], escape[0]), quoted)
    return re.escape(str(json.loads(as_json, strict=False)))


def _spelled_out(rules: dict[str, list[str | _Reference]]) -> dict[str, str]:
    uses = {rule: [each.name for each in parts if isinstance(each, _Reference)] for rule, parts in rules.items()}
    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"its rule {error.args[1][0]} is recursive, and only ?, * and + can repeat") from None
    patterns: dict[str, str] = {}
    size = 0
    for rule in order:
        if rule not in rules:
            raise ValueError(f"it does not define {rule}")
        _check_brackets(rules[rule], rule)
        parts = [patterns[each.name] if isinstance(each, _Reference) else each for each in rules[rule]]
        if (size := size + sum(map(len, parts))) > _MOST_CHARACTERS:
            raise ValueError(f"spelled out, it has over {MAX_GRAMMAR_CHARACTERS} characters")
        patterns[rule] = f"({''.join(parts)})"
    return patterns


_COMMON_PATTERNS = _spelled_out(_rules(_COMMON))
