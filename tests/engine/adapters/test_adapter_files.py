"""What an adapter's folder may hold, and what is refused before any request runs."""

import json
import shutil
from functools import partial

import pytest
import torch
from mutations import mutate_file, mutated_settings, mutated_tensors, outcomes
from oracle import GREEDY, OPTIONS, assert_greedy_match, prompt
from safetensors.torch import load_file, save_file
from tiny_adapters import save_adapter

from engine import LLM, GenerationError, LoRARequest, RequestError, SamplingParams
from engine.errors import ConfigError, ModelError

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"
SHORT = SamplingParams(**GREEDY, max_tokens=2)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint("llama")[0], **OPTIONS, device="cpu", num_kv_blocks=8, enable_lora=True) as llm:
        yield llm


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters("llama")[1][0][0].lora_path, tmp_path / "adapter")


@pytest.fixture
def oracle(adapters):
    return adapters("llama")[1][0][1]


def settings(**changes):
    return lambda folder: (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def tensors(change):
    def edit(folder):
        held = {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}
        save_file({name: value for name, value in change(held).items() if value is not None}, folder / WEIGHTS)

    return edit


def one(name, change):
    return tensors(lambda held: held | {name: change(held.get(name))})


def as_pickle(folder, change=lambda tensor: tensor):
    torch.save({name: change(tensor) for name, tensor in load_file(folder / WEIGHTS).items()}, folder / PICKLE)
    (folder / WEIGHTS).unlink()


def generate(llm, folder):
    return llm.generate([prompt(5)] * 2, SHORT, lora_request=[None, LoRARequest("mine", 1, folder)])[1:]


@pytest.mark.parametrize(
    "change",
    [
        as_pickle,
        settings(unsloth_version="2026.3", unsloth_load_in_4bit="false", trained_by={"run": 7}, lorap_lr_ratio=16),
        settings(wandb_config={"project": "a"}, use_flash_attention=True, lora_plus_lr_ratio=16, use_cache=True),
        settings(future_variant=None, lora_dropout=0.1, init_lora_weights="gaussian", modules_to_save=[]),
        lambda folder: (folder / CONFIG).write_text((folder / CONFIG).read_text(), "utf-8-sig", newline="\r\n"),
        one(TABLE, lambda table: table.bfloat16()),
        one("base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight", lambda _: torch.ones(4, 4)),
        tensors(lambda held: {n.replace(".model.layers", ".model.language_model.layers"): t for n, t in held.items()}),
        tensors(lambda held: {f"_orig_mod.{name}": tensor for name, tensor in held.items()}),
    ],
)
def test_other_forms_of_the_same_adapter_give_the_same(llm, copy, oracle, change):
    change(copy)
    assert_greedy_match(oracle, generate(llm, copy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (settings(use_dora=True), "use_dora.*DoRA"),
        (settings(modules_to_save=["lm_head"]), "modules_to_save"),
        (settings(bias="all"), "bias to 'all'"),
        (settings(peft_type="IA3"), "IA3"),
        (settings(task_type="SEQ_CLS"), "SEQ_CLS"),
        (settings(init_lora_weights="pissa_niter_4"), "pissa_niter_4.*changes the base"),
        (settings(future_variant={"on": 1}), "future_variant"),
        (settings(use_mora=True), "use_mora"),
        (settings(layer_replication=[[0, 2]]), "layer_replication"),
        (settings(use_rslora="false"), "use_rslora must be True or False"),
        (settings(r=0), "r must be an integer"),
        (settings(lora_alpha="16"), "lora_alpha must be a number"),
        (settings(rank_pattern={"(": 2}), "not a regular expression"),
        (settings(rank_pattern={"q_proj": 2}), r"q_proj has the shape \(4, 96\).*imply \(2, 96\)"),
        (one(f"{QUERY}.lora_B.weight", lambda up: up[:-1]), r"lora_B of .*q_proj has the shape \(95, 4\)"),
        (one(f"{QUERY}.lora_B.weight", lambda _: None), "lack lora_B of .*q_proj"),
        (one(f"{QUERY}.lora_A.weight", lambda down: down * torch.nan), "q_proj hold NaN"),
        (one(f"{QUERY}.lora_A.weight", lambda down: down.char()), "torch.int8"),
        (one(f"{QUERY}.lora_magnitude_vector", lambda _: torch.ones(96)), "lora_magnitude_vector, which is not"),
        (one("base_model.model.model.norm.weight", lambda _: torch.ones(96)), r"norm\.weight, which is not"),
        (one(QUERY.replace("0", "3") + ".lora_A.weight", lambda _: torch.ones(4, 96)), r"layers\.3.*no such matrix"),
        (one(TABLE, lambda table: table * 1.1), "embed_tokens.* differs from the model's own"),
        (one(TABLE, lambda table: table.repeat(2, 1)), "Added tokens"),
        (partial(as_pickle, change=lambda tensor: tensor.to("meta")), "saved without its values"),
        (partial(as_pickle, change=torch.Tensor.to_sparse), "is sparse"),
        (tensors(lambda _: {}), "no LoRA matrix"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "cannot be read"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"), "git-lfs"),
        (lambda folder: (folder / WEIGHTS).rename(folder / PICKLE), r"adapter_model\.bin"),
        (lambda folder: (folder / WEIGHTS).unlink(), "neither adapter_model"),
        (lambda folder: (folder / CONFIG).write_text("{"), "not usable JSON"),
        (lambda folder: (folder / CONFIG).unlink(), "no adapter_config.json"),
        (shutil.rmtree, "not a folder. Give the folder that holds adapter_config.json"),
    ],
)
def test_what_cannot_be_applied_is_refused_before_any_request_runs(llm, copy, change, message):
    change(copy)
    before = llm.get_counters()
    with pytest.raises(RequestError, match=f"Request 1: Cannot load the adapter 'mine' .*{message}"):
        generate(llm, copy)
    assert llm.get_counters() == before


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)], ids=len)
def test_a_mutated_adapter_runs_or_is_refused(llm, copy, seeds):
    sound = json.loads((copy / CONFIG).read_text()) | {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"head": 2}}
    held = {name: each.clone() for name, each in load_file(copy / WEIGHTS).items() if QUERY in name or "embed" in name}
    savers = [save_file, torch.save, partial(torch.save, _use_new_zipfile_serialization=False)]

    def attempt(chance):
        part, save = chance.choice(["settings", "tensors", "file"]), chance.choice(savers)
        (copy / CONFIG).write_text(json.dumps(mutated_settings(sound, chance) if part == "settings" else sound))
        next(copy.glob("adapter_model.*")).unlink()
        weights = copy / (WEIGHTS if save is save_file else PICKLE)
        save(mutated_tensors(held, chance) if part == "tensors" else held, weights)
        if part == "file":
            mutate_file(weights, chance)
        return len(generate(llm, copy)[0].outputs[0].token_ids)

    assert outcomes(seeds, attempt, (RequestError, GenerationError)) == {2, "refused"}


def test_a_rank_over_the_limit_names_the_option(llm, adapters):
    with pytest.raises(RequestError, match="Raise max_lora_rank to 20"):
        generate(llm, adapters("llama")[1][1][0].lora_path)


def test_an_adapter_for_fewer_layers_is_refused_unless_it_says_so(llm, checkpoint, tmp_path):
    _, oracle = save_adapter(checkpoint("llama")[1], tmp_path, target_modules=["q_proj"], layers_to_transform=0)
    assert_greedy_match(oracle, generate(llm, tmp_path))
    settings(layers_to_transform=None)(tmp_path)
    with pytest.raises(RequestError, match=r"include layers\.1\.self_attn\.q_proj, but its weights end before"):
        generate(llm, tmp_path)


def test_positions_that_peft_would_misread_are_refused(checkpoint, tmp_path):
    folder, model = checkpoint("opt")
    save_adapter(model, tmp_path, target_modules=["embed_positions"])
    with (
        LLM(folder, **OPTIONS, device="cpu", num_kv_blocks=8, enable_lora=True) as llm,
        pytest.raises(RequestError, match="embed_positions"),
    ):
        generate(llm, tmp_path)


def test_mistakes_in_a_call_are_named(llm, checkpoint, copy):
    with pytest.raises(RequestError, match="2 prompts and 1 LoRARequests"):
        llm.generate([prompt(5)] * 2, lora_request=[None])
    with pytest.raises(RequestError, match="lora_request must be a LoRARequest"):
        llm.generate(prompt(5), lora_request=str(copy))
    with pytest.raises(RequestError, match="lora_path must be"):
        LoRARequest("mine", 1, "")
    with pytest.raises(ConfigError, match="max_loras has no use without enable_lora"):
        LLM(checkpoint("llama")[0], max_loras=2)
    with (
        LLM(checkpoint("llama")[0], **OPTIONS, device="cpu", num_kv_blocks=8) as plain,
        pytest.raises(RequestError, match="enable_lora"),
    ):
        generate(plain, copy)


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapter_given_as_the_model_runs_on_its_base(adapters, load, tmp_path, beside):
    base, (_, (request, oracle), _) = adapters("llama")
    shutil.copytree(request.lora_path, tmp_path, dirs_exist_ok=True)
    settings(base_model_name_or_path="/gone" if beside else str(base))(tmp_path)
    if beside:
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    assert_greedy_match(oracle, load(tmp_path).generate(prompt(5), SHORT))


@pytest.mark.parametrize(
    ("base", "message"), [(None, "names no base"), ("/gone", "/gone is not a folder"), ("itself", "is an adapter too")]
)
def test_an_adapter_whose_base_is_of_no_use_is_refused(copy, base, message):
    settings(base_model_name_or_path=str(copy) if base == "itself" else base)(copy)
    with pytest.raises(ModelError, match=f"Cannot load {copy}: .*{message}"):
        LLM(copy, **OPTIONS)
