"""The tiny model writes random bytes, so its text is full of broken characters and of near misses of stop strings."""

import json
from collections import defaultdict

import pytest


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_adds_up_to_the_unstreamed_reply(tiny, seed):
    options = {"prompt": ["é one", "two"], "n": 2, "seed": seed, "temperature": 1, "max_tokens": 60, "logprobs": 2}
    options |= {"echo": seed % 2 == 0, "stop": [f"{letter}\ufffd" for letter in "abcdef"]}
    whole = tiny.complete(**options)
    streamed = defaultdict(list)
    *chunks, last = tiny.complete(**options, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices
    assert last.usage == whole.usage
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        pieces = streamed[choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [choice.finish_reason]
        for field in ("tokens", "text_offset"):
            assert [x for piece in pieces for x in getattr(piece.logprobs, field)] == getattr(choice.logprobs, field)


def test_a_start_token_takes_no_room_in_the_echo(tiny):
    scores = tiny.complete("aéb", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert scores.tokens == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert scores.text_offset == [0, 0, 1, 1, 2]


def test_a_long_prompt_is_scored_whole(tiny):
    (first, *_), whole = (tiny.complete("a" * 600, echo=True, logprobs=0, stream=s) for s in (True, False))
    assert (
        first.choices[0].logprobs.text_offset[:601] == whole.choices[0].logprobs.text_offset[:601] == [0, *range(600)]
    )


def test_a_chat_tokens_bytes_join_into_the_text(tiny):
    (choice,) = tiny.chat(
        logprobs=True, max_tokens=100, temperature=1, seed=1, logit_bias={0: -99, 1: -99, 2: -99}
    ).choices
    data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert not data.isascii()
    assert data.decode(errors="replace") == choice.message.content


@pytest.mark.parametrize(
    "option",
    [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}, {"top_p": 0.1}, {"min_p": 0.9}],
    ids=json.dumps,
)
def test_an_option_changes_a_seeded_sample(tiny, option):
    def sample(**options):
        return tiny.complete(temperature=1, seed=3, max_tokens=40, extra_body={"ignore_eos": True, **options})

    assert sample().choices == sample().choices != sample(**option).choices


def test_a_top_p_of_0_keeps_only_the_likeliest_token(tiny):
    assert tiny.complete(temperature=2, top_p=0).choices == tiny.complete().choices


def test_max_tokens_is_16_for_a_completion_that_leaves_it_out(tiny):
    assert tiny.complete(extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def test_the_template_gets_its_keyword_arguments(tiny):
    plain, marked = (tiny.chat(max_tokens=0, extra_body={"chat_template_kwargs": k}) for k in ({}, {"mark": "==>"}))
    assert (plain.usage.prompt_tokens, marked.usage.prompt_tokens) == (len("user:Hello\n"), len("user==>Hello\n"))


def test_usage_and_token_ids_can_come_with_every_chunk(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"return_token_ids": True, "ignore_eos": True}
    *chunks, last = tiny.chat(max_tokens=5, stream=True, stream_options=options, extra_body=extra)
    ids = []
    for chunk in chunks:
        ids += getattr(chunk.choices[0], "token_ids", [])
        assert (chunk.usage.completion_tokens, chunk.usage.prompt_tokens) == (len(ids), len(chunks[0].prompt_token_ids))
    assert (ids, last.usage.completion_tokens) == (tiny.chat(max_tokens=5, extra_body=extra).choices[0].token_ids, 5)


def test_a_completions_choices_have_their_prompts_ids_and_their_own(tiny):
    options = {"max_tokens": 3, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    whole, chunks = tiny.complete([[5], [6, 7]], **options).choices, list(tiny.complete([6, 7], stream=True, **options))
    assert [(each.prompt_token_ids, len(each.token_ids)) for each in whole] == [([5], 3), ([6, 7], 3)]
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == whole[1].token_ids
    assert chunks[0].choices[0].prompt_token_ids == [6, 7]
