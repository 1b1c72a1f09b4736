"""What one request may cost the others, and what it may learn of them."""

import asyncio

import openai
import pytest
from server_process import NAME

from engine import RequestError
from engine.server.admission import Admission
from engine.server.api.errors import ApiError
from engine.text import limits
from engine.text.chat import Chat, Conversation
from engine.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "a" * 4096}] * 1024


def test_each_key_that_is_presented_has_its_own_prefix_cache(cramped):
    def cached(headers, **fields):
        body = {"model": NAME, "prompt": [9] * 20, "max_tokens": 1, **fields}
        return cramped.post("/v1/completions", json=body, headers=headers).json()["usage"]["prompt_tokens_details"]

    ann, bob = {"Authorization": "Bearer ann"}, {"Authorization": "Bearer bob"}
    hits = [cached(ann), cached(bob), cached({}), cached({}, cache_salt="ann"), cached({"x-api-key": "ann"})]
    assert [hit["cached_tokens"] for hit in hits] == [0, 0, 0, 0, 16]


def test_tokenize_keeps_to_the_limits_of_a_prompt(cramped):
    assert "characters" in cramped.post("/tokenize", json={"prompt": "1 " * 10**6}).json()["error"]["message"]
    assert "limit is 524288" in cramped.post("/detokenize", json={"tokens": [5] * 600_000}).json()["error"]["message"]


def test_a_text_of_too_many_tokens_is_refused_before_it_is_tokenised_whole():
    sizes = []
    with pytest.raises(RequestError, match="more than 524288 tokens"):
        limits.TextLimit(2**17).check("a" * 2**21, lambda text: sizes.append(len(text)) or [0] * len(text), "prompt")
    assert sizes == [2**16] * 9


@pytest.mark.parametrize(
    ("loop", "words"),
    [("{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}", "took over"), ("{{ big }}", "wrote")],
)
def test_a_template_that_costs_too_much_is_stopped(tiny_model, monkeypatch, loop, words):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.2)
    template = f"{{% for a in messages %}}{loop}{{% endfor %}}"
    with pytest.raises(RequestError, match=words):
        Chat(Tokenizer(tiny_model), template).render(Conversation(MESSAGES, variables={"big": "a" * 2**22}))


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"bad_words": ["a" * 1000] * 20, "n": 4}, "bad_words"),
        ({"logprobs": 20, "max_tokens": 30_000, "n": 2}, "logprobs"),
    ],
)
def test_fields_that_multiply_are_limited_together(tiny, fields, parameter):
    with pytest.raises(openai.BadRequestError, match="the limit is") as caught:
        tiny.complete(extra_body=fields)
    assert caught.value.param == parameter


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    async def main():
        admission = Admission(8, 64, max_body_size=2**14)
        with admission.enter() as first, admission.enter() as second:
            admission.hold(first, 2**20 + 2**16)
            admission.hold(second, 2**16)
            with pytest.raises(ApiError, match="large bodies"):
                admission.hold(second, 2**16 + 1)
        with admission.enter() as third:
            admission.hold(third, 2**20)

    asyncio.run(main())
