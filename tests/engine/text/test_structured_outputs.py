"""A model with random weights knows no JSON, so whatever holds here is the masks' doing."""

import json
import re

import pytest

from engine import GenerationError, RequestError, SamplingParams, StructuredOutputsParams

SCHEMA = {
    "$defs": {"Size": {"enum": ["S", "größer"]}},
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/Size"}, "count": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["size", "count"],
    "additionalProperties": False,
}
OF_SCHEMA = r'\{"size": ?"(S|größer)", ?"count": ?[1-9][0-9]\}'
FORMS = [
    ({"json": SCHEMA}, OF_SCHEMA),
    ({"json": json.dumps(SCHEMA)}, OF_SCHEMA),
    ({"regex": "[a-c]{20}-[0-9]"}, "[a-c]{20}-[0-9]"),
    ({"choice": ["yes", 'a "no" 🦙']}, 'yes|a "no" 🦙'),
    ({"grammar": 'start: "(" ("x" | "y") ")"'}, r"\([xy]\)"),
    ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
]


@pytest.fixture(params=[1, 2], ids=["in turn", "planning ahead"])
def start(request, tiny_model, load):
    def make(**options):
        llm = load(tiny_model, skip_tokenizer_init=False, max_model_len=128, **options)
        llm._engine.limits = llm._engine.limits._replace(steps_in_flight=request.param)
        llm._engine.guides._ahead = request.param > 1
        return llm

    return make


def held(form, **fields):
    return SamplingParams(**{"max_tokens": 60, **fields}, structured_outputs=StructuredOutputsParams(**form))


def assert_forms_hold(llm, **fields):
    free = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    alone = llm.generate("Free", free)[0].outputs[0].token_ids
    first, *results = llm.generate(["Free", *"abcdef"], [free, *(held(form, **fields) for form, _ in FORMS)])
    assert first.outputs[0].token_ids == alone
    for result, (_, pattern) in zip(results, FORMS, strict=True):
        for output in result.outputs:
            assert (bool(re.fullmatch(pattern, output.text)), output.finish_reason) == (True, "stop"), output.text


def test_every_form_holds_with_every_sampling_option(start):
    llm = start()
    assert_forms_hold(llm, temperature=0, logprobs=2, prompt_logprobs=1, logit_bias={2: 100, 40: 100})
    assert_forms_hold(llm, n=2, temperature=5, top_k=200, top_p=0.99, min_p=0.001, seed=1, frequency_penalty=2)
    assert_forms_hold(llm, min_tokens=60, ignore_eos=True, repetition_penalty=1000, allowed_token_ids=[9])


def test_forms_hold_through_preemption(start):
    llm = start(num_kv_blocks=7)
    assert_forms_hold(llm, n=2)
    assert llm.get_counters().preemptions > 0


@pytest.mark.slow
def test_forms_hold_on_two_ranks(start, monkeypatch):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    assert_forms_hold(start(tensor_parallel_size=2, enforce_eager=True), n=2)


def test_masks_reach_the_right_rows_of_a_large_batch(start):
    llm = start(max_num_seqs=70, max_num_batched_tokens=256, num_kv_blocks=None)
    params = [SamplingParams(max_tokens=3, allowed_token_ids=[row + 3] if row % 3 else None) for row in range(70)]
    for row, result in enumerate(llm.generate(["a"] * 70, params)):
        assert (result.outputs[0].token_ids == [row + 3] * 3) == bool(row % 3)


def test_json_mode_gives_an_object(start):
    llm = start()
    closing = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(["}", '"']), 8)
    outputs = llm.generate("a", held({"json_object": True}, n=4, seed=0, logit_bias=closing, max_tokens=120))[0].outputs
    assert [type(json.loads(output.text)) for output in outputs] == [dict] * 4


def test_each_of_several_end_tokens_may_come_only_once_the_form_is_complete(start, tmp_path):
    x, y = start().get_tokenizer().convert_tokens_to_ids(["x", "y"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": x}))
    params = held({"regex": "[xy]{3}"}, temperature=0, logit_bias={x: 100})
    assert start(generation_config=tmp_path).generate("a", params)[0].outputs[0].token_ids == [y, y, y, x]


def test_the_next_step_is_under_way_while_masks_are_made(start):
    engine = start()._engine
    request = engine.intake.prepare("a", held({"regex": "a{9}"}))
    request.compile()
    engine.add(request)
    for count in range(1, 4):
        engine.step()
        assert request.completions[0].parser.text == "a" * count
        assert len(engine._in_flight) == engine.limits.steps_in_flight - 1


def test_a_bad_word_is_barred_only_at_its_last_token(start):
    llm = start()
    a, b = llm.get_tokenizer().convert_tokens_to_ids(["a", "b"])
    params = SamplingParams(temperature=0, max_tokens=7, logit_bias={a: 100, b: 60}, bad_words=["aaa"])
    assert llm.generate("x", params)[0].outputs[0].text == "aabaaba"


def test_a_grammar_that_fails_on_the_way_fails_only_its_request(start):
    dead_end = held({"grammar": 'start: "a" /[bc]/ never\nnever: never "d"'})
    with pytest.raises(GenerationError, match="could not be followed") as caught:
        start().generate(["a", "b"], [dead_end, held({"choice": ["fine"]})])
    assert caught.value.results[1].outputs[0].text == "fine"


def test_what_cannot_be_compiled_is_refused_and_the_engine_goes_on(tiny_model, load):
    llm = load(tiny_model, skip_tokenizer_init=False)
    # Enough to overflow llguidance's stack.
    chain = {f"a{i}": {"type": "array", "items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(3000)}
    for form, words in [
        ({"json": {"$defs": chain | {"a3000": {}}, "$ref": "#/$defs/a0"}}, "nests too deeply"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no token can continue"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": dict}, "model_json_schema"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"choice": "yes"}, "list of strings"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ]:
        with pytest.raises(RequestError, match=words) as caught:
            llm.generate("a", held(form))
        assert caught.value.parameter == "structured_outputs"
    assert llm.generate("a", held({"choice": ["b"]}))[0].outputs[0].text == "b"
