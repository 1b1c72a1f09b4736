import copy
import functools
import json
import shutil

import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, which on a busy machine spend their time waiting for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Family name -> (folder, transformers model)."""
    from tiny_models import FAMILIES, save_checkpoint

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_checkpoint(FAMILIES[family], folder)

    return make


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    """A tiny DeepSeek-V4.1: (folder, its oracle with no KV rounding)."""
    pytest.importorskip("nemo_automodel", reason="the oracle needs Python 3.11")
    from deepseek_oracle import TINY, DeepseekOracle, save_deepseek

    folder = save_deepseek(TINY, tmp_path_factory.mktemp("deepseek"))
    return folder, DeepseekOracle(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A seeded Llama with a long context, a token for each byte, and no chat template."""
    import tokenizers
    import transformers
    from tiny_models import FAMILIES, save_checkpoint

    folder = tmp_path_factory.mktemp("served")
    config = copy.deepcopy(FAMILIES["llama"])
    config.max_position_embeddings, config.num_hidden_layers = 32_768, 1
    save_checkpoint(config, folder)
    entries = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({entry: id for id, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def caller_model(tmp_path_factory):
    """Whatever it is asked, it thinks, says a word and calls two tools in the Hermes form."""
    from scripted_model import CALLS, TEMPLATE, save_scripted

    return save_scripted(tmp_path_factory.mktemp("caller"), CALLS, TEMPLATE)


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of a family's checkpoint with other settings in config.json. `...` removes one."""

    def make(family, **changes):
        folder = shutil.copytree(checkpoint(family)[0], tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return make


@pytest.fixture
def warned(caplog):
    """The engine's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name.startswith("engine") and r.levelname == "WARNING"]


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def load(device):
    """Makes an LLM with the oracle's options, and closes it after the test."""
    from oracle import OPTIONS

    from engine import LLM

    opened = []

    def make(folder, **options):
        opened.append(LLM(folder, **{**OPTIONS, "device": device, "num_kv_blocks": 256, **options}))
        return opened[-1]

    yield make
    for llm in opened:
        llm.close()


@pytest.fixture(scope="session")
def smollm2():
    """The name of a real model. Tests that take it need the hub or its cache."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
