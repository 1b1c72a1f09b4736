"""/v1/chat/completions and /v1/models on SmolLM2, through the openai client."""

import transformers
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server_process import NAME

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def test_a_reply_has_openais_shape_and_the_templates_tokens(smol, smollm2):
    raw = smol.client.chat.completions.with_raw_response.create(
        model=NAME, messages=MESSAGES, temperature=0, logprobs=True, top_logprobs=3
    )
    reply = ChatCompletion.model_validate_json(raw.text, strict=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(choice.logprobs.content))
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1]).decode() == choice.message.content
    for entry in choice.logprobs.content:
        first, second, third = entry.top_logprobs
        assert first.token == entry.token
        assert entry.logprob == first.logprob >= second.logprob >= third.logprob


def test_a_stream_has_openais_shape_and_ends_with_the_usage(smol):
    options = {"max_completion_tokens": 3, "n": 2}
    chunks = list(smol.chat(QUESTION, stream=True, stream_options={"include_usage": True}, **options))
    *pieces, last = (ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in chunks)
    whole = smol.chat(QUESTION, **options)
    assert len({chunk.id for chunk in chunks}) == 1
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(piece.usage is None for piece in pieces)
    for choice in whole.choices:
        own = [piece.choices[0] for piece in pieces if piece.choices[0].index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
        assert "".join(part.delta.content for part in own) == choice.message.content == "The capital of"


def test_the_clients_stream_helper_builds_a_message_that_can_be_sent_back(smol):
    with smol.client.chat.completions.stream(model=NAME, messages=MESSAGES, temperature=0, stop=" of") as stream:
        answer = stream.get_final_completion().choices[0].message
    assert answer.content == "The capital"
    for again in (answer, answer.model_dump()):
        assert smol.chat(messages=[*MESSAGES, again, *MESSAGES], max_tokens=1).choices[0].message.content


def test_text_parts_and_the_developer_role_make_the_same_prompt(smol):
    def scored(role, content):
        messages = [{"role": role, "content": content}, *MESSAGES]
        reply = smol.chat(messages=messages, max_tokens=0, extra_body={"prompt_logprobs": 0})
        return [int(*entry) for entry in reply.choices[0].prompt_logprobs[1:]]

    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    assert scored("developer", parts) == scored("system", "Be brief.\nBe kind.")


def test_models_have_openais_shape(smol):
    model = Model.model_validate(smol.client.models.retrieve(NAME).to_dict(), strict=True)
    assert (model.id, model.max_model_len) == (NAME, 1024)
    assert [model.id for model in smol.client.models.list()] == [NAME, "alias"]
