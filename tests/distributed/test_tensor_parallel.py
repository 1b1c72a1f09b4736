"""Two ranks, one rank and an oracle agree on one model, in float32. It is eager transformers, but for DeepSeek."""

import functools
import gc
import importlib.metadata
import importlib.util
import platform
import random
import re
from dataclasses import dataclass
from pathlib import Path

import hub_weights
import invariance
import psutil
import pytest
import torch
import transformers
from deepseek_oracle import UNROUNDED, DeepseekOracle, save_deepseek
from greedy_comparison import TOLERANCE, Completion, check_against_oracle, check_same
from tiny_models import save_checkpoint
from variants import VARIANTS

import engine
from engine import LLM, SamplingParams
from engine.errors import ConfigError
from engine.models.settings import read_settings

# Prompt and output lengths, on both sides of a block's edge, of a step's budget and of the stand-ins' window.
LENGTHS = ((1, 12), (5, 3), (15, 16), (16, 8), (17, 1), (44, 16), (150, 10))
TOKENS_A_STEP = 64
TOP_TOKENS = 5
DEEPSEEK = "deepseek_v41_text"

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Run:
    completions: list[Completion]
    workers: list[psutil.Process]
    nccl_logs: list[str]


@pytest.fixture(scope="module", autouse=True)
def _installed_wheel(add_note):
    """What is tested must be what ships."""
    add_note(f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}")
    origin = Path(engine.__file__).resolve()
    wheels = importlib.metadata.distributions(name="pinion-engine")
    installed = {Path(file.locate()).resolve() for wheel in wheels if wheel.read_text("WHEEL") for file in wheel.files}
    if origin not in installed or importlib.util.find_spec("build_tools"):
        pytest.fail(f"the source tree can be imported (engine is {origin}). Install the wheel itself.", pytrace=False)


@pytest.fixture(scope="module")
def device(pytestconfig):
    if torch.cuda.is_available():
        return "cuda"
    if pytestconfig.getoption("require_gpu"):
        cure = 'Check its CUDA build and the driver, or set CUDA_VISIBLE_DEVICES="" and omit --require-gpu'
        pytest.fail(f"a GPU is expected, and torch {torch.__version__} finds none. {cure}.", pytrace=False)
    return "cpu"


@pytest.fixture(scope="module")
def checkpoint(pytestconfig, tmp_path_factory, add_note):
    model, stand_in = pytestconfig.getoption("model"), pytestconfig.getoption("stand_in")
    try:
        if pytestconfig.getoption("stand_in_only"):
            raise hub_weights.UnavailableError("models.toml marks it stand_in_only")
        folder = Path(model) if Path(model).is_absolute() else hub_weights.fetch(model)
    except hub_weights.UnavailableError as error:
        reason = str(error)
    else:
        add_note("weights from the folder" if Path(model).is_absolute() else "real weights")
        return folder
    if stand_in is None:
        pytest.fail(f"{model} cannot be had ({reason}), and models.toml lists no stand-in for it", pytrace=False)
    if pytestconfig.getoption("require_weights"):
        pytest.fail(f"{model} cannot be had ({reason}), and --require-weights rules out its stand-in", pytrace=False)
    add_note(f"stand-in weights, seeded and random ({reason})")
    folder = tmp_path_factory.mktemp("stand-in")
    if stand_in["model_type"] == DEEPSEEK:
        if not importlib.util.find_spec("nemo_automodel"):
            pytest.fail(f"the oracle of {model} is missing. Install nemo-automodel and pillow.", pytrace=False)
        return save_deepseek(stand_in, folder, narrow=True)
    defaults = transformers.AutoConfig.for_model(stand_in["model_type"])
    # transformers would accept a misspelt key, and build the model without that feature.
    if unknown := [key for key in stand_in if not hasattr(defaults, key)]:
        pytest.fail(f"models.toml: {type(defaults).__name__} has no {', '.join(unknown)}", pytrace=False)
    config = transformers.AutoConfig.for_model(**stand_in)
    # Keeps activations near 1: smaller weights hide faults in attention, and larger ones amplify rounding.
    config.initializer_range = config.init_std = config.hidden_size**-0.5
    save_checkpoint(config, folder)
    return folder


@pytest.fixture(scope="module")
def config(checkpoint):
    return read_settings(checkpoint).text


@pytest.fixture(scope="module")
def variant(pytestconfig, checkpoint, config, tmp_path_factory, add_note):
    made = VARIANTS[pytestconfig.getoption("variant")](checkpoint, tmp_path_factory.mktemp("variant"))
    if config.model_type == DEEPSEEK:
        made.options |= UNROUNDED
        add_note("against nemo-automodel, with KV rounding off on both sides")
    if made.note:
        add_note(made.note)
    return made


@pytest.fixture(scope="module")
def prompts(config):
    rng = random.Random(0)
    return [[rng.randrange(config.vocab_size) for _ in range(length)] for length, _ in LENGTHS]


@pytest.fixture(scope="module")
def runs(device, variant, prompts, tmp_path_factory):
    """The batch on 2 ranks and on 1. Each engine is gone before the next loads, so one copy of the model must fit."""
    return {ranks: _generate(variant, prompts, ranks, device, tmp_path_factory.mktemp("nccl")) for ranks in (2, 1)}


def _load(variant, ranks, device, **options):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda" and torch.cuda.device_count() < ranks:
            patch.setenv("ENGINE_SHARE_GPU", "1")
        return LLM(
            str(variant.model),
            **variant.options,
            **options,
            tensor_parallel_size=ranks,
            device=device,
            skip_tokenizer_init=True,
            max_model_len=max(map(sum, LENGTHS)) + 1,
            max_num_seqs=len(LENGTHS),
            max_num_batched_tokens=TOKENS_A_STEP,
        )


def _generate(variant, prompts, ranks, device, nccl_folder):
    # Asking for prompt log-probabilities changes which rows the engine computes, so the batch holds both kinds.
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            logprobs=TOP_TOKENS,
            prompt_logprobs=TOP_TOKENS if index % 2 else None,
        )
        for index, (_, max_tokens) in enumerate(LENGTHS)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_DEBUG", "INFO")
        patch.setenv("NCCL_DEBUG_SUBSYS", "INIT,COLL")
        patch.setenv("NCCL_DEBUG_FILE", str(nccl_folder / "%p.log"))
        try:
            with _load(variant, ranks, device, dtype="float32") as llm:
                adapters = [variant.adapter(index) for index in range(len(prompts))]
                results = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
                workers = psutil.Process().children()
        finally:
            nccl_logs = [path.read_text(errors="replace") for path in nccl_folder.iterdir()]
            for warning in re.findall(r".*NCCL WARN.*", "".join(nccl_logs)):
                print(warning)
    del llm
    gc.collect()
    torch.cuda.empty_cache()
    return Run([_completion(*case) for case in zip(prompts, params, results, strict=True)], workers, nccl_logs)


def _completion(prompt, params, result):
    output = result.outputs[0]
    assert len(output.token_ids) == len(output.logprobs) == params.max_tokens
    token_ids = (*prompt, *output.token_ids)
    reported = dict(enumerate(output.logprobs, len(prompt)))
    if params.prompt_logprobs:
        assert len(result.prompt_logprobs) == len(prompt)
        reported |= dict(enumerate(result.prompt_logprobs[1:], 1))
    for position, entries in reported.items():
        assert token_ids[position] in entries
        assert len(entries) >= TOP_TOKENS
    logprobs = {position: {token: entry.logprob for token, entry in row.items()} for position, row in reported.items()}
    return Completion(len(prompt), token_ids, logprobs)


@pytest.fixture(scope="module")
def oracle(checkpoint, config, variant, device, runs):
    """Its log-probabilities. It asks for `runs` so that it loads after the engines have gone."""
    if config.model_type == DEEPSEEK:
        model = DeepseekOracle(checkpoint)
    else:
        # Only the eager path applies every feature of a model; SDPA drops Gemma 2's attention cap.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager"
        ).to(device)
    variant.prepare(model)

    @functools.cache
    @torch.inference_mode()
    def logprobs(index, token_ids):
        with variant.applied(model, index):
            rows = model(torch.tensor([token_ids[:-1]], device=device)).logits[0].log_softmax(-1).cpu()
        assert rows.std(-1).min() > 10 * TOLERANCE, "this model's output is too flat to show a fault"
        return rows

    return logprobs


def test_a_request_has_the_same_bits_alone_in_a_batch_and_scored_again(checkpoint, variant, prompts, device, add_note):
    """It comes first, so that its engine has gone before the oracle loads. Its type is the device's default."""
    if read_settings(checkpoint).family.varies_with_batch:
        with pytest.raises(ConfigError, match="cannot keep batch_invariant"):
            _load(variant, 1, device, batch_invariant=True)
        add_note("refuses batch_invariant")
        return
    sampling = {"seed": 0, "ignore_eos": True, "logprobs": invariance.TOP}
    jobs = [
        invariance.Job(
            prompt, SamplingParams(temperature=index % 2, max_tokens=count, **sampling), variant.adapter(index)
        )
        for index, (prompt, (_, count)) in enumerate(zip(prompts, LENGTHS, strict=True))
    ]
    with _load(variant, 2, device, batch_invariant=True) as llm:
        together = invariance.run(llm, jobs)
        assert [invariance.run(llm, [job])[0] for job in jobs] == together
        assert invariance.run(llm, jobs, dict(enumerate(together))) == together
    add_note("the same bits alone, in a batch and scored again")


def test_two_ranks_match_one(runs):
    for two, one in zip(runs[2].completions, runs[1].completions, strict=True):
        check_same(two, one)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_match_transformers(ranks, runs, oracle, add_note):
    completions = enumerate(runs[ranks].completions)
    differences = [check_against_oracle(each, oracle(index, each.token_ids)) for index, each in completions]
    note = f"largest difference {max(differences):.1e}, limit {TOLERANCE:.0e}, with tensor_parallel_size={ranks}"
    print(note)
    add_note(note)


def test_each_rank_is_a_process_that_ends_with_the_engine(runs):
    workers = runs[2].workers
    assert len(workers) == 2
    assert not [worker for worker in workers if worker.is_running()]


def test_ranks_use_nccl_on_gpus_only(runs, config, device, add_note):
    """NCCL's own log is the witness, whatever the engine says that it used."""
    logs = runs[2].nccl_logs
    all_reduces = [len(re.findall(r"AllReduce: opCount .*\[nranks=2\]", log)) for log in logs]
    if device == "cpu":
        assert not any(all_reduces)
        add_note("2 ranks on the CPU")
        return
    # A check of the link at start-up would log a few as well; a forward pass logs some for every layer.
    assert sum(count >= config.num_hidden_layers for count in all_reduces) == 2, (
        f"NCCL logged {all_reduces} all-reduces"
    )
    library = re.search(r"NCCL version \S+", "".join(logs))
    placement = "sharing one" if torch.cuda.device_count() == 1 else "on two"
    add_note(f"2 ranks {placement} {torch.cuda.get_device_name()}, over {library[0] if library else 'NCCL'}")
