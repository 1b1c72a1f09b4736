"""A Lark grammar's pattern, tried on llguidance inside a JSON string."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from engine.common.structured_outputs import schema_text
from engine.text.lark_patterns import as_pattern

EDITS = r"""
// As an agent's tool for edits has it.
?start: "*** Edit" LF change+ "*** Done" LF?
change.2: "@ " /(.+)/ LF line*  -> named
    | "drop" LF
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = "start: N (/[+-]/ N)~1..2\nN: DIGITS '.'?\n%import common.INT -> DIGITS\n%ignore ' '".replace("'", '"')


def fits(grammar, text):
    schema = schema_text({"type": "string", "pattern": f"^({as_pattern(grammar)})$"})
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(json.dumps(text, ensure_ascii=False).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDITS, '*** Edit\n@ a/"é"\n+\tx = "\\n"\n-\ndrop\n*** Done', "*** Edit\n@ a\nx\n*** Done"),
        (SUMS, " 1. + 22-3 ", "1 .+2"),
        (r"start: /^[(^]\$$|^b$/", "^$", "b$"),
        (SUMS, "1+2", "1+2+3+4"),
        ('start: "a.b"i ["x".."z"] /q.r/s "\\x41\\\\"{2}', "A.Byq\nrA\\A\\", "aXbq.rA\\A\\"),
        (
            "start: SIGNED_NUMBER WS ESCAPED_STRING\n%import common (SIGNED_NUMBER, WS, ESCAPED_STRING)",
            '-.5e3\n"\\""',
            '1 "',
        ),
        ("start: C_COMMENT\n%import common.C_COMMENT", "/* a * / **/", "/* a */ */"),
    ],
)
def test_the_pattern_takes_what_the_grammar_does(grammar, good, bad):
    assert (fits(grammar, good), fits(grammar, bad)) == (True, False)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: "(" start ")" | "a"', "start is recursive"),
        ("start: other", "does not define other"),
        ('first: "a"', "does not define start"),
        ('start: "a"\nstart: "b"', "start twice"),
        ('start: "a") | ("b"', "brackets of start"),
        ("start: /a)|(b/", "brackets of a regex"),
        ("start: %json {}", "from '%json {}' on"),
        ("start: A\n%import common.A", "no A"),
        ('start: r40\nr0: "a"\n' + "".join(f"r{n + 1}: r{n} r{n}\n" for n in range(40)), "over 262144 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_what_no_pattern_can_hold_is_refused_with_the_cause(grammar, words):
    with pytest.raises(ValueError, match=words):
        as_pattern(grammar)
