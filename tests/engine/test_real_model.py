import subprocess
import sys

import pytest
import torch
import transformers
from oracle import worst_error

from engine import LLM, RequestError, SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(smollm2):
    with LLM(smollm2, device="cpu") as llm:
        yield llm


def test_chat_uses_the_templates_ids_and_ends_its_turn(llm, smollm2):
    (result,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=40, logprobs=2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    assert result.prompt_token_ids == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    (output,) = result.outputs
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert "Paris" in output.text
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        smollm2, dtype=torch.float32, attn_implementation="eager"
    )
    assert worst_error(oracle, [result]) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_published_weights_run_through_transformers(name, options):
    params, scores = SamplingParams(temperature=0, max_tokens=12, logprobs=0), []
    for impl in ("transformers", "auto")[: 1 if options else 2]:
        with LLM(name, device="cpu", max_model_len=256, model_impl=impl, **options) as llm:
            (output,) = llm.chat(QUESTION, params)[0].outputs
        assert "Paris" in output.text
        scores.append(output.cumulative_logprob)
    assert max(scores) - min(scores) < 1e-3


def test_a_stop_string_inside_a_token_cuts_the_text(llm):
    (result,) = llm.generate("The capital of France is", SamplingParams(temperature=0, stop=["never", "ris"]))
    (output,) = result.outputs
    assert (output.text, output.finish_reason, output.stop_reason) == (" Pa", "stop", "ris")


def test_a_prompts_last_character_stays_out_of_the_output(llm):
    assert "\ufffd" not in llm.generate("1, 2, 3 \ufffd", SamplingParams(logit_bias={28: 100}))[0].outputs[0].text


def test_a_stop_string_waits_for_min_tokens(llm):
    (result,) = llm.generate("1, 2, 3, 4", SamplingParams(temperature=0, stop=",", min_tokens=3))
    assert result.outputs[0].text == ", 5"


def test_chat_takes_several_conversations_and_another_template(llm):
    template = "{{ messages[0].content }}{{ ending }}"
    options = {"chat_template": template, "chat_template_kwargs": {"ending": "!"}}
    results = llm.chat(
        [QUESTION, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]],
        SamplingParams(max_tokens=1),
        **options,
    )
    assert [result.prompt for result in results] == ["What is the capital of France?!", "Hi!"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate("a" * 3_000_000), "the limit is 2097152"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "2 prompts and 1 SamplingParams"),
        (lambda llm: llm.chat([]), "non-empty list"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image"}]}]), "Only text"),
        (lambda llm: llm.chat("Hi"), "non-empty list"),
        (lambda llm: llm.chat([{"role": "user", "contents": "Hi"}]), '"content": ...'),
        (lambda llm: llm.chat(QUESTION, chat_template="chat.jinja"), "text of a Jinja template"),
        (lambda llm: llm.chat(QUESTION, chat_template_kwargs={"add_generation_prompt": False}), "may not set"),
        (lambda llm: llm.chat(QUESTION, chat_template_kwargs="brief"), "a dictionary"),
        (lambda llm: llm.chat(QUESTION, add_generation_prompt="no"), "True or False"),
        (lambda llm: llm.chat(QUESTION, chat_template="{{ raise_exception('take turns') }}"), "take turns"),
    ],
)
def test_bad_text_is_refused(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


@pytest.mark.slow
def test_the_command_is_greedy_and_imports_no_server_library(smollm2):
    script = (
        "import sys; from engine.cli import main; main(sys.argv[1:]);"
        "assert not {'fastapi', 'uvicorn', 'prometheus_client'} & sys.modules.keys()"
    )
    arguments = ["generate", smollm2, "The capital of France is", "--max-tokens", "2", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True)
    assert done.stdout == b" Paris.\n"
    assert b"\r" not in done.stderr, "a progress bar was drawn into a log"
