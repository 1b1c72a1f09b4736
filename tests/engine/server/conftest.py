import importlib.util
import warnings

import pytest
from server_process import Server

# A machine that only runs the GPU tests may lack the server's libraries.
collect_ignore_glob = [] if importlib.util.find_spec("fastapi") else ["test_*.py"]

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('system must come first') }}{% endif %}"
    "{% if 'taboo' in message.content %}{{ raise_exception('no taboos') }}{% endif %}"
    "{{ message.role }}{{ mark | default(':') }}{{ message.content }}\n{% endfor %}"
)


@pytest.fixture(autouse=True)
def completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text(TEMPLATE)
    return path


@pytest.fixture(scope="session")
def smol(smollm2):
    with Server(smollm2, "--num-kv-blocks", 256, "--max-model-len", 1024) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tiny_model, template):
    """It has a key, and limits that a test can reach: 4 sequences run, and 4 more may wait."""
    limits = ["--max-num-seqs", 4, "--max-queue-length", 4, "--max-body-size", 4_000_000, "--client-timeout", 2]
    variables = {"ENGINE_API_KEY": "sesame"}
    with Server(tiny_model, *limits, "--chat-template", template, variables=variables, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def awkward_model(tmp_path_factory):
    """A seeded Llama with a SentencePiece tokenizer. Token 257, "!", has a NaN embedding, and 258 is " Hi"."""
    import torch
    import transformers
    from tiny_models import FAMILIES, build_model

    folder, model = tmp_path_factory.mktemp("awkward"), build_model(FAMILIES["llama"])
    model.get_input_embeddings().weight.data[257] = torch.nan
    model.save_pretrained(folder)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(253)), "▁", "!", "▁Hi"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = "{{ reasoning_effort }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def cramped(awkward_model):
    """It runs under `ulimit -n 1024`, with a cache that is shorter than the model's context."""
    limited = "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)); del sys.argv[:2]"
    launcher = ("-c", f"{limited}; import engine.__main__")
    with Server(awkward_model, "--num-kv-blocks", 20, "--client-timeout", 3600, launcher=launcher) as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """It calls `weather` for Paris, then for Köln, and then answers. Its log has the prompts."""
    from agent_model import save_agent

    options = ["--num-kv-blocks", 1024, "--api-key", "sesame", "--enable-log-requests"]
    with Server(save_agent(tmp_path_factory.mktemp("agent")), *options, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log
