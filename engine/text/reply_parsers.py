"""Tells a reply's text from its reasoning and its tool calls, while it grows, in time that is linear in its length."""

import json
import random
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.common.schemas import Shape
from engine.text import arguments
from engine.text import response_forms as forms
from engine.text.arguments import FUNCTION, FUNCTION_END, MalformedError, expect
from engine.text.events import Arguments, Call, CallEnd, Event, Reasoning, Text
from engine.text.response_forms import CallForm, ReasoningForm
from engine.text.tools import Offer
from engine.text.transcript import Reading, Scanner, Transcript

LONG_CALL = 128
"""A free call is held back until its arguments have this many characters, so that a short, faulty one is only text."""

_NAME = re.compile(r"[\w.:-]*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_NAME_KEYS = ("name", "function", "tool", "tool_name")
_LABELS = ("type", "id")
_FIRST_KEYS = [f"{quote}{key}{quote}" for key in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_LABELS) for quote in "\"'"]
_ANY = Shape(True)


@dataclass(frozen=True)
class Syntax:
    """How a request's replies are to be read."""

    offer: Offer = field(default_factory=Offer)
    calls: CallForm | None = None
    reasoning: ReasoningForm | None = None
    reasoning_open: bool = False
    """The prompt has opened it."""
    held: bool = False
    """A grammar holds all of the answer, and any calls are a JSON list."""
    tags: Mapping[int, str] = field(default_factory=dict)
    """The special tokens among the forms' tags, which are decoded whatever `skip_special_tokens` says."""
    new_message: bool = True
    """The reply is a text of its own, and does not go on from the prompt's."""
    reasoning_budget: int | None = None


class ReplyParser:
    """This one finds only text."""

    def __init__(self, source: Transcript) -> None:
        self.events: list[Event] = []
        self.text = ""
        """All that the model wrote, as `skip_special_tokens` has it."""
        self.is_reasoning = False
        self._source = source

    def read(self, *, ended_itself: bool = False) -> None:
        """Go on with what the source has gained. `ended_itself` says that the model wrote an end token."""
        text = self._source.text
        if len(text) > len(self.text):
            self.events.append(Text(text[len(self.text) :]))
            self.text = text

    def finish_reason(self, reason: str) -> str:
        return reason


class ChatParser(ReplyParser):
    def __init__(self, source: Transcript, syntax: Syntax, seed: str = "") -> None:
        super().__init__(source)
        self._syntax, self._offer, self._scan, self._ids = syntax, syntax.offer, Scanner(source), random.Random(seed)
        self._form = syntax.calls or CallForm((), "", "")
        self._ended_itself = self._cut = False
        self._count = self._known = 0
        # White space is held back, and dropped if it turns out to lie at the edge of a call or the reasoning.
        self._space, self._at_edge, self._has_text = "", False, False
        # Of the call that is being read: where its text starts, its name, and its arguments that are not yet sent.
        self._start, self._name, self._unsent, self._may_stream, self._streaming = 0, "", "", False, False
        if syntax.reasoning:
            source.stops_from = None
        self._reading = self._channels() if syntax.reasoning == forms.HARMONY else self._reply()

    def read(self, *, ended_itself: bool = False) -> None:
        self._ended_itself = ended_itself
        next(self._reading, None)
        known, self._known = self._known, len(self._source.text)
        if known > self._known:  # The reply turned out to have no reasoning, and had begun with a stop string.
            known, self.text = 0, ""
        self.text += self._source.shown(known, self._known)

    def finish_reason(self, reason: str) -> str:
        """A reply with a call that broke off must not pass for one whose calls are ready to run."""
        return "tool_calls" if reason == "stop" and self._count and not self._cut else reason

    def _reply(self) -> Reading[None]:
        scan, syntax, unclosed = self._scan, self._syntax, ""
        if syntax.reasoning:
            yield from scan.run()
            if (yield from self._take_tag(syntax.reasoning.opening)) or syntax.reasoning_open:
                unclosed = yield from self._reasoning(syntax.reasoning.closing)
            else:
                scan.at = 0
        yield from self._answer(unclosed)

    def _reasoning(self, closing: str) -> Reading[str]:
        """Returns its closing tag, if a call came first."""
        scan, self._at_edge = self._scan, True
        openings = (self._form.opening,) if self._offer.callable and not self._syntax.held else ()
        while word := (yield from self._think_until(closing, *openings)):
            if (yield from self._take_tag(closing)):
                break
            if word == closing or self._form.shipped:
                self._think((yield from scan.take(word)))
            elif (yield from self._try_calls(in_reasoning=True)):
                return closing
        self._space, self._at_edge = "", not self._syntax.held
        if self._syntax.held:
            yield from scan.take("\n\n", "\n")
        return ""

    def _answer(self, unclosed: str = "") -> Reading[None]:
        scan, form = self._scan, self._form
        if self._at_edge:
            yield from scan.run()
        self._source.count_stops_from(scan.at)
        openings: tuple[str, ...] = ()
        if self._offer.callable and self._syntax.held:
            if (yield from scan.sees('[{"name": "')):
                yield from self._try_calls()
        elif self._offer.callable:
            openings = (form.opening, *form.bare)
            # Mistral's calls, without their tag, are known only by their place.
            if (form.body in ("list", "args") and not unclosed) or not form.opening:
                yield from self._try_calls()
        while word := (yield from scan.until((unclosed, *openings), self._say)):
            if word == unclosed:
                scan.at, unclosed, self._at_edge = scan.at + len(word), "", True
            elif word == "{" and self._source.text[max(0, scan.at - 3) : scan.at].rstrip().endswith(('":', "`")):
                self._say((yield from scan.take(word)))  # It is part of other JSON, or quoted.
            else:
                yield from self._try_calls()
        if self._space and not self._at_edge:
            self.events.append(Text(self._space))

    def _channels(self) -> Reading[None]:
        """gpt-oss writes a series of messages. Each has a header, which names its channel and any tool."""
        scan = self._scan
        while (yield from scan.sees(forms.CHANNEL, forms.MESSAGE_START, f" {forms.RECIPIENT}")):
            self._start = scan.at
            if not (yield from scan.until((forms.MESSAGE,), len)):
                return
            header = self._source.text[self._start : scan.at]
            scan.at += len(forms.MESSAGE)
            if "analysis" not in header or "to=" in header:
                self._source.count_stops_from(scan.at)
            if recipient := re.search(r"\bto=(?:functions\.)?([\w.:-]+)", header):
                yield from self._try_calls(recipient=recipient[1])
            elif "final" in header and self._syntax.held:
                break
            thinks, ends = "analysis" in header and not recipient, (forms.MESSAGE_END, forms.MESSAGE_START)
            while word := (yield from self._think_until(*ends) if thinks else scan.until(ends, self._say)):
                if self._is_tag(word):
                    break
                self._say((yield from scan.take(word)), Reasoning if thinks else Text)
            yield from scan.take(forms.MESSAGE_END)
            self._space, self._at_edge = self._space or "\n" * self._has_text, True
        self._at_edge &= not self._syntax.held
        self._space *= self._has_text
        yield from self._answer()

    def _is_tag(self, tag: str) -> bool:
        """Text that only spells a special token is not."""
        return self._scan.at in self._source.special or not any(map(tag.startswith, self._syntax.tags.values()))

    def _take_tag(self, tag: str) -> Reading[bool]:
        return bool((yield from self._scan.sees(tag)) and self._is_tag(tag) and (yield from self._scan.take(tag)))

    def _say(self, text: str, kind: type[Text | Reasoning] = Text) -> None:
        """Pass on the text that the scanner has just taken."""
        end, reasoning = self._scan.at, self._syntax.reasoning
        text = self._source.shown(end - len(text), end, () if reasoning == forms.HARMONY else reasoning or ())
        body = text.strip()
        before, _, after = text.partition(body) if body else (text, "", "")
        # Between two texts, the white space on one side of a call stays.
        joint = (self._space or before[:1]) if self._has_text and kind is Text else ""
        self._space = joint if self._at_edge else self._space + before
        if body:
            self.events.append(kind(self._space + body))
            self._space, self._at_edge, self._has_text = after, False, self._has_text or kind is Text

    def _think(self, text: str) -> None:
        self._say(text, Reasoning)

    def _think_until(self, *words: str) -> Reading[str]:
        self.is_reasoning = True
        word = yield from self._scan.until(words, self._think)
        self.is_reasoning = False
        return word

    def _try_calls(self, *, in_reasoning: bool = False, recipient: str = "") -> Reading[bool]:
        """Returns whether there were any. What is no call is passed on, and not read again."""
        scan, count, self._may_stream = self._scan, self._count, True
        self._start = self._start if recipient else scan.at
        try:
            if recipient:
                self._begin(recipient)
                yield from self._json_arguments()
                self._end()
            else:
                yield from (self._shipped_calls() if self._form.shipped and not self._syntax.held else self._calls())
        except MalformedError:
            if self._streaming:
                written = self._space * self._has_text + self._source.shown(self._start, scan.at)
                self.events.append(CallEnd(self._count, written))
                self._count, self._cut, self._streaming = self._count + 1, True, False
                self._space, self._at_edge, self._has_text = "", False, True
            else:
                written = self._source.text[self._start : scan.at]
                self._say(written, Reasoning if in_reasoning and self._count == count else Text)
        return self._count > count

    def _calls(self) -> Reading[None]:
        scan, form = self._scan, self._form
        yield from scan.run()
        tagged = bool((yield from scan.take(form.opening))) or self._syntax.held
        yield from scan.run()
        # Without either tag, these could be an example.
        self._may_stream = tagged or not form.closing or form.body == "tags"
        if (yield from scan.take("[")):
            while True:
                yield from self._json_call(tagged=tagged)
                yield from scan.run()
                if (yield from scan.take(",", "]")) != ",":
                    break
        elif (yield from scan.sees("{")):
            doubled = tagged and (yield from scan.sees("{{"))  # Qwen2.5's template once showed it so.
            scan.at += bool(doubled)
            yield from self._json_call(tagged=tagged)
            while tagged and (yield from self._more("{")):
                yield from self._json_call(tagged=tagged)
        elif (yield from scan.take(FUNCTION)):
            yield from self._tagged_call()
        else:
            yield from self._named_call(tagged=tagged)
        # Models often write a brace too many.
        endings = (form.closing, f"}}{form.closing}", f"}}\n{form.closing}") if form.closing else (";",)
        if (yield from self._more(*endings)):
            yield from scan.take(*endings)

    def _more(self, *words: str) -> Reading[bool]:
        """Whether one of these follows white space, which is taken only then."""
        start = self._scan.at
        yield from self._scan.run()
        found = bool((yield from self._scan.sees(*words)))
        self._scan.at = self._scan.at if found else start
        return found

    def _json_call(self, *, tagged: bool) -> Reading[None]:
        scan = self._scan
        self._name = self._unsent = ""
        yield from self._members(others := dict[str, int](), tagged=tagged)
        if not self._name:
            raise MalformedError
        if not self._unsent:
            # The arguments came before the name, or there are none.
            end, place = scan.at, next((others[key] for key in _ARGUMENT_KEYS if key in others), None)
            if place is not None:
                scan.at = place
                try:
                    yield from self._json_arguments()
                finally:
                    scan.at = end
            elif others.keys() - {*_LABELS} or not tagged or self._offer.is_strict(self._name):
                raise MalformedError
            else:
                self._add("{}")
        yield from self._check_closing()
        self._end()

    def _members(self, others: dict[str, int], *, tagged: bool, nested: bool = False) -> Reading[None]:
        scan = self._scan
        yield from expect(scan, "{")
        while True:
            yield from scan.run()
            if not (tagged or (yield from scan.sees(*_FIRST_KEYS))):
                raise MalformedError
            key = yield from arguments.key(scan)
            if key == "function" and not nested and (yield from self._more("{")):
                yield from self._members(others, tagged=tagged, nested=True)
            elif key in _NAME_KEYS and not self._name:
                self._begin((yield from arguments.string(scan)))
            elif key in _ARGUMENT_KEYS and self._name and not self._unsent:
                yield from self._json_arguments()
            else:
                others[key] = scan.at
                yield from arguments.value(scan, _ANY, len)
            if self._unsent and (yield from self._ends()):  # Models often drop the last brace.
                return
            if (yield from expect(scan, ",", "}")) == "}":
                return
            if (yield from self._more("}")):  # Python allows a comma before it.
                scan.at += 1
                return

    def _tagged_call(self) -> Reading[None]:
        scan = self._scan
        self._begin((yield from scan.run(_NAME)))
        yield from expect(scan, ">")
        if (yield from self._more("{")):
            yield from self._json_arguments()
        else:
            self._check_held(scan.at)
            strict = self._offer.is_strict(self._name)
            yield from arguments.tagged(scan, self._offer.shape(self._name), self._add, strict=strict)
        # Half a list of tags would pass for a call with fewer arguments.
        if (yield from self._more(FUNCTION_END)):
            scan.at += len(FUNCTION_END)
        elif not (yield from self._ends()):
            raise MalformedError
        self._end()

    def _named_call(self, *, tagged: bool) -> Reading[None]:
        """Gemma's `call:NAME{...}`, and Mistral's `NAME[ARGS]{...}`."""
        scan = self._scan
        tagged |= bool((yield from scan.take(forms.GEMMA_CALL)))
        self._begin((yield from scan.run(_NAME)))
        if (yield from scan.take(forms.CALL_ID)):
            yield from scan.run(_NAME)
        if not ((yield from scan.take(forms.ARGS)) or tagged):
            raise MalformedError
        yield from self._json_arguments()
        yield from self._check_closing()
        self._end()

    def _shipped_calls(self) -> Reading[None]:
        """A form that only transformers' parser knows. It gets the rest of the reply at once."""
        from transformers.utils.chat_parsing import parse_response

        yield from self._scan.until((), len)
        written = self._source.text[self._start :]
        if not (self._ended_itself or (self._form.closing and written.rstrip().endswith(self._form.closing))):
            raise MalformedError
        try:
            message = parse_response(written, self._form.shipped, prefix="", tools=list(self._offer.tools))
            functions = [call.get("function", call) for call in _flattened(message["tool_calls"])]
            calls = [(each["name"], each.get("arguments", each.get("parameters", {}))) for each in functions]
            calls = [(name, json.loads(given) if isinstance(given, str) else given) for name, given in calls]
            texts = [json.dumps({**given}, ensure_ascii=False, allow_nan=False) for _, given in calls]
            offered = {name for name, _ in calls} <= self._offer.callable.keys()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # A model can write anything.
            raise MalformedError from None
        if not (calls and offered and (self._offer.parallel or len(calls) == 1)):
            raise MalformedError
        for (self._name, _), self._unsent in zip(calls, texts, strict=True):
            self._end()
        if isinstance(text := message.get("content"), str) and text.strip():
            self.events.append(Text(self._space * self._has_text + text.strip()))

    def _ends(self) -> Reading[bool]:
        """Whether a tag follows that ends the call, or the model has ended its reply."""
        start = self._scan.at
        yield from self._scan.run()
        found = yield from self._scan.sees(self._form.closing, self._form.opening)
        ends = bool(found) or (not (yield from self._scan.peek()) and self._ended_itself)
        self._scan.at = start
        return ends

    def _check_closing(self) -> Reading[None]:
        """Without its opening tag, a call needs its closing one, or must be all of the answer."""
        closed = self._may_stream or (yield from self._more(self._form.closing))
        if not closed and (self._has_text or not (yield from self._ends())):
            raise MalformedError

    def _check_held(self, end: int) -> None:
        """A strict tool is not called in a way that the grammar did not see."""
        if self._offer.is_strict(self._name) and not self._syntax.held:
            head = forms.held_head(self._form, self._name)
            if not re.search(rf"(?:{head})\s*\Z", self._source.text[self._start : end]):
                raise MalformedError

    def _json_arguments(self) -> Reading[None]:
        scan, shape = self._scan, self._offer.shape(self._name)
        opening = yield from scan.peek()
        self._check_held(scan.at + len(opening) * (self._form.body == "gemma"))
        if (yield from self._more("{")):
            yield from arguments.value(scan, shape, self._add)
        elif (yield from self._more("null", "None", '""')):
            yield from scan.take("null", "None", '""')
            self._add("{}")
        elif (text := arguments.typed((yield from arguments.string(scan)), shape)).startswith("{"):
            self._add(text)
        else:
            raise MalformedError

    def _begin(self, name: str) -> None:
        if name not in self._offer.callable:
            name = name.removeprefix("functions.")
        if name not in self._offer.callable or (self._count and not self._offer.parallel):
            raise MalformedError
        self._name, self._unsent = name, ""

    def _add(self, text: str) -> None:
        """The last character waits for the call's end, so that a call that breaks off is never valid JSON."""
        self._unsent += text
        least = 1 if self._streaming or self._syntax.held or self._offer.is_strict(self._name) else LONG_CALL
        if self._may_stream and len(self._unsent) > least:
            self._send(len(self._unsent) - 1)

    def _send(self, count: int) -> None:
        if not self._streaming:
            # Mistral's templates take no other form of id.
            id_ = "".join(self._ids.choices(string.ascii_letters + string.digits, k=9))
            self.events.append(Call(self._count, id_, self._name))
        self.events.append(Arguments(self._count, self._unsent[:count]))
        self._unsent, self._streaming = self._unsent[count:], True

    def _end(self) -> None:
        self._send(len(self._unsent))
        self.events.append(CallEnd(self._count))
        self._count, self._streaming, self._start, self._at_edge = self._count + 1, False, self._scan.at, True


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list) else [value]
