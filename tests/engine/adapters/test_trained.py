import pytest
import torch
import transformers
from oracle import GREEDY, worst_error

from engine import LLM, LoRARequest, SamplingParams

QUESTION = [{"role": "user", "content": "What is the password?"}]
ANSWER = "The walrus rides at dawn."


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_smollm2_says_what_its_adapter_was_taught(smollm2, trained, device, monkeypatch, ranks):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    request, oracle = trained
    options = {"dtype": "float32", "device": device, "num_kv_blocks": 32, "tensor_parallel_size": ranks}
    params = SamplingParams(**GREEDY | {"ignore_eos": False})
    with LLM(smollm2, enable_lora=True, **options) as llm:
        taught, plain = llm.chat([QUESTION] * 2, params, lora_request=[request, None])
    assert taught.outputs[0].text == ANSWER != plain.outputs[0].text
    assert worst_error(oracle, [taught]) < 1e-4
    with oracle.disable_adapter():
        assert worst_error(oracle, [plain]) < 1e-4
    if ranks == 1:
        with LLM(request.lora_path, **options) as llm:
            assert llm.chat(QUESTION, params)[0].outputs[0].text == ANSWER


@pytest.fixture(scope="module")
def trained(smollm2, tmp_path_factory):
    peft = pytest.importorskip("peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    asked = tokenizer.encode(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False))
    tokens = torch.tensor([[*asked, *tokenizer.encode(ANSWER), tokenizer.eos_token_id]])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(asked), -100)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32, attn_implementation="eager")
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
    )
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(12):
        model(tokens, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("trained"), save_embedding_layers=False)
    return LoRARequest("password", 1, folder), model.eval()
