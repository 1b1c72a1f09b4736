import pytest
import tokenizers as tk
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engine import SamplingParams
from engine.checkpoints.files import ModelFiles
from engine.text.detokenizer import Detokenizer
from engine.text.tokenizer import Tokenizer

LETTERS = bytes_to_unicode()
# In a byte-level vocabulary, the end of one Cyrillic letter and the start of the next.
STRADDLING = LETTERS[0xB0] + LETTERS[0xD1]
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
texts = st.lists(st.sampled_from([*"ab .\né語🙂", " the", "🙂‍↔️", "𓀀"]), min_size=1, max_size=20).map("".join)


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request, smollm2, tmp_path_factory):
    if request.param == "byte-level":
        loaded = Tokenizer(ModelFiles(smollm2).folder)
        loaded.wrapped.add_tokens([STRADDLING])
        return loaded
    # The kind that Llama 2 has: it drops a first space, and spells unknown characters in bytes.
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abthe.", "▁a", "ab", "th", "the", "▁the"]
    merges = [("▁", "a"), ("a", "b"), ("t", "h"), ("th", "e"), ("▁", "the")]
    made = tk.Tokenizer(tk.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    made.normalizer = tk.normalizers.Sequence([tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")])
    steps = [
        tk.decoders.Replace("▁", " "),
        tk.decoders.ByteFallback(),
        tk.decoders.Fuse(),
        tk.decoders.Strip(" ", 1, 0),
    ]
    made.decoder = tk.decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>").save_pretrained(folder)
    return Tokenizer(folder)


def stream(tokenizer, prompt, tokens, **fields):
    """Returns the pieces joined and the stop string, having checked that no piece is ever taken back."""
    detokenizer, seen = Detokenizer(tokenizer, prompt, SamplingParams(**fields)), ""
    for token in tokens:
        detokenizer.add(token)
        assert detokenizer.text.startswith(seen)
        seen = detokenizer.text
        if detokenizer.stop:
            break
    detokenizer.finish()
    assert detokenizer.text.startswith(seen)
    return detokenizer.text, detokenizer.stop


@quick
@given(before=texts, text=texts)
def test_the_pieces_join_to_the_whole(tokenizer, before, text):
    prompt, tokens = tokenizer.encode(before), tokenizer.encode(text)
    streamed, _ = stream(tokenizer, prompt, tokens)
    assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + tokens)
    assert "\ufffd" not in streamed


@quick
@given(text=texts, stops=st.lists(texts.map(lambda text: text[:3]), min_size=1, max_size=3), include=st.booleans())
def test_text_ends_at_the_first_stop_string_and_loses_nothing_else(tokenizer, text, stops, include):
    prompt, tokens = tokenizer.encode("a"), tokenizer.encode(text)
    whole = tokenizer.decode(prompt + tokens)[1:]
    streamed, stop = stream(tokenizer, prompt, tokens, stop=stops, include_stop_str_in_output=include)
    end = next((end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
    if end is None:
        assert (streamed, stop) == (whole, None)
    else:
        assert streamed + ("" if include else stop) == whole[:end]


def test_a_character_cut_off_by_the_length_limit_is_marked(tokenizer):
    streamed, _ = stream(tokenizer, tokenizer.encode("a"), tokenizer.encode("b𓀀")[:-1])
    assert streamed.strip().rstrip("\ufffd") == "b"
    assert streamed.endswith("\ufffd")


def test_a_piece_keeps_its_leading_space(tokenizer):
    assert tokenizer.piece(tokenizer.encode("a the")[-1]) == " the"


def spell(tokenizer, data):
    """A token for each byte."""
    if tokenizer.wrapped.convert_ids_to_tokens(0) == "<0x00>":
        return list(data)
    return tokenizer.wrapped.convert_tokens_to_ids([LETTERS[byte] for byte in data])


@pytest.fixture(scope="module")
def runs(tokenizer):
    """Tokens that leave the text unsettled however often they are repeated."""
    pieces = {"stray": b"\x80", "unended": b"\xf0\x9f\x99", "replacement": "\ufffd".encode()}
    found = {name: spell(tokenizer, data) for name, data in pieces.items()}
    found |= {"special": [tokenizer.wrapped.eos_token_id], "unknown": [len(tokenizer.wrapped) + 1]}
    straddling = tokenizer.wrapped.get_vocab().get(STRADDLING)
    return found | {"straddling": [straddling] if straddling else found["stray"]}


KINDS = ["stray", "unended", "replacement", "special", "unknown", "straddling"]


@pytest.mark.parametrize("kind", KINDS)
def test_work_grows_linearly_over_a_run_of_tokens_that_settle_no_text(tokenizer, runs, kind, monkeypatch):
    decode, sizes, work = tokenizer.decode, [], []
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: sizes.append(len(ids)) or decode(ids, **options))
    for repeats in (300, 1200):
        stream(tokenizer, tokenizer.encode("a"), runs[kind] * repeats)
        work.append(sum(sizes))
        sizes.clear()
    assert work[1] < 5 * work[0]


@quick
@given(parts=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 70), texts), max_size=3), skip=st.booleans())
def test_such_runs_read_as_they_do_in_the_whole(tokenizer, runs, parts, skip):
    prompt, tokens = tokenizer.encode("a"), []
    for kind, repeats, text in parts:
        tokens += runs[kind] * repeats + spell(tokenizer, "語".encode()) + tokenizer.encode(text) + prompt
    streamed, _ = stream(tokenizer, prompt, tokens, skip_special_tokens=skip)
    assert "a" + streamed == tokenizer.decode(prompt + tokens, skip_special_tokens=skip)


def test_a_completion_keeps_its_space_after_a_prompt_that_ends_in_special_tokens(tokenizer, runs):
    the = tokenizer.encode("a the")[-1:]
    assert stream(tokenizer, tokenizer.encode("a") + runs["special"] * 9, the)[0] == " the"
