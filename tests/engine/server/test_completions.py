"""/v1/completions on SmolLM2, through the openai client."""

import asyncio

import pytest
import torch
import transformers
from openai.types import Completion
from server_process import NAME

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2)


def test_a_reply_has_openais_shape_and_exact_usage(smol, tokenizer):
    raw = smol.client.completions.with_raw_response.create(model=NAME, prompt=PROMPT, temperature=0, max_tokens=2)
    reply = Completion.model_validate_json(raw.text, strict=True)
    assert (reply.model, reply.choices[0].text, reply.choices[0].finish_reason) == (NAME, " Paris.", "length")
    length = len(tokenizer.encode(PROMPT))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        length,
        2,
        length + 2,
    )


def test_every_form_of_prompt_gives_the_same_choices_in_order(smol, tokenizer):
    texts = [PROMPT, "1, 2, 3, 4,"]
    ids = [tokenizer.encode(text) for text in texts]
    singles = [smol.complete(prompt, max_tokens=2).choices[0].text for prompt in (texts[0], ids[1])]
    assert singles == [" Paris.", " 5"]
    for prompts in (texts, ids):
        reply = smol.complete(prompts, n=2, max_tokens=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(i, singles[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 8)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_scores_are_those_of_transformers(smol, smollm2, tokenizer, max_tokens):
    ids = tokenizer.encode(PROMPT + " Paris, and the capital of Italy is Rome, as everyone in Europe knows")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    reply = smol.complete([ids], echo=True, logprobs=1, max_tokens=max_tokens)
    scores, scored = reply.choices[0].logprobs, slice(1, len(ids))
    assert (len(scores.tokens), reply.usage.completion_tokens) == (len(ids) + max_tokens, max_tokens)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[scored] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in scores.top_logprobs[scored]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


def test_offsets_point_into_the_text_past_characters_of_several_tokens(smol):
    (choice,) = smol.complete("A 🦙 café is", echo=True, logprobs=0, max_tokens=2).choices
    assert choice.text.startswith("A 🦙 café is")
    assert "bytes:\\x99" in choice.logprobs.tokens
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text[offset:].startswith(token)


def test_a_stop_string_that_spans_tokens_never_reaches_a_stream(smol):
    chunks = list(smol.complete("1, 2, 3,", stop=["never", ", 6"], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_logit_bias_and_the_engines_own_options_take_effect(smol, tokenizer):
    (cat,), end = tokenizer.encode(" cat"), tokenizer.eos_token_id
    assert smol.complete(logit_bias={cat: 100}, max_tokens=2).choices[0].text == " cat cat"
    assert smol.complete(logit_bias={cat: 100}, extra_body={"stop_token_ids": [cat]}).usage.completion_tokens == 1
    assert smol.complete(logit_bias={end: 100}, extra_body={"min_tokens": 2}).usage.completion_tokens == 3
    assert smol.complete(PROMPT, temperature=2, max_tokens=2, extra_body={"top_k": 1}).choices[0].text == " Paris."
    (choice,) = smol.complete(PROMPT, max_tokens=1, extra_body={"prompt_logprobs": 0}).choices
    assert [entry and int(*entry) for entry in choice.prompt_logprobs] == [None, *tokenizer.encode(PROMPT)[1:]]


def test_cached_tokens_are_counted_in_usage_and_metrics(smol):
    prompt, before = list(range(1000, 1020)), smol.metrics()
    cached = [smol.complete(prompt, max_tokens=2).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert cached == [0, 16]
    gained = {name: value - before.get(name, 0) for name, value in smol.metrics().items()}
    assert gained["prompt_tokens_total"] == 40
    assert gained["prefix_cache_hit_tokens_total"] == 16
    assert gained["generation_tokens_total"] == 4
    assert gained["time_to_first_token_seconds_count"] == gained["time_per_output_token_seconds_count"] == 2


def test_the_async_client_works_under_kserves_prefix(smol):
    async def ask():
        async with smol.connect("/openai/v1", asynchronous=True) as client:
            options = {"model": "alias", "temperature": 0, "max_tokens": 2}
            whole, stream, models = await asyncio.gather(
                client.completions.create(prompt=PROMPT, **options),
                client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], stream=True, **options),
                client.models.list(),
            )
            streamed = "".join([chunk.choices[0].delta.content async for chunk in stream])
            return whole.choices[0].text, streamed, [model.id for model in models.data]

    assert asyncio.run(ask()) == (" Paris.", "Hello!", [NAME, "alias"])
