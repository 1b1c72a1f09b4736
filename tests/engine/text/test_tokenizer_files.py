import codecs
import io
import json

import pytest
import sentencepiece
import transformers

from engine import SamplingParams
from engine.errors import ModelError
from engine.text.tokenizer import Tokenizer

TEXT = "the cat sat on the mat"
TEMPLATE = "{% for message in messages %}\n{{ message.content }}\n{% endfor %}c"
STUB = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]), model_writer=model, model_type="bpe", vocab_size=24, minloglevel=2
    )
    return model.getvalue()


@pytest.fixture
def folder(edited):
    """A byte-level BPE, in the files of transformers 4."""
    files = {
        "vocab.json": json.dumps({"<|endoftext|>": 0, "a": 1, "b": 2, "c": 3, "ab": 4, "Ċ": 5}),
        "merges.txt": "#version: 0.2\na b\n",
        "tokenizer_config.json": '{"tokenizer_class": "GPT2Tokenizer"}',
        "special_tokens_map.json": '{"eos_token": "<|endoftext|>"}',
        "added_tokens.json": "{}",
        "chat_template.jinja": TEMPLATE,
    }
    folder = edited("gpt2")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def chat(llm, **options):
    (result,) = llm.chat([{"role": "user", "content": "ab"}], SamplingParams(max_tokens=1), **options)
    return result.prompt, result.prompt_token_ids


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_lone_tokenizer_model_loads(edited, pieces, family, settings):
    folder = edited(family)
    (folder / "tokenizer.model").write_bytes(pieces)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(TEXT) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(TEXT)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.model", STUB, "tokenizer.model is only a git-lfs stub"),
        ("tokenizer.model", b"IQ== 0\n", "tokenizer.model is damaged, or is no sentencepiece model"),
        ("tokenizer.json", STUB, "tokenizer.json is only a git-lfs stub"),
        ("tokenizer.json", b'{"model": ', "tokenizer.json is not usable JSON"),
        ("chat_template.jinja", STUB, "chat_template.jinja is only a git-lfs stub"),
        ("chat_template.jinja", TEMPLATE.encode("utf-16"), "chat_template.jinja is not in UTF-8"),
        ("tokenizer_config.json", b'{"add_bos_token": "false"}', "In tokenizer_config.json, add_bos_token must be"),
        ("tokenizer_config.json", b'{"auto_map": {"AutoTokenizer": ["own.Splitter", null]}}', "names own.Splitter"),
        ("merges.txt", None, "no tokenizer"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named(folder, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content:
        (folder / file).write_bytes(content)
    if file == "tokenizer.model":
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(ModelError, match=message):
        Tokenizer(folder)


def test_a_stub_that_is_not_needed_does_no_harm(folder, load):
    Tokenizer(folder).wrapped.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(STUB)
    assert chat(load(folder, skip_tokenizer_init=False)) == ("ab\nc", [4, 5, 3])


def test_mistral_common_does_not_choose_the_tokenizer(folder, monkeypatch):
    """transformers acts here as it does where that package is installed and the folder has a tekken.json."""
    auto, mistral = transformers.models.auto.tokenization_auto, "transformers.integrations.mistral.tokenizer"
    Tokenizer(folder).wrapped.save_pretrained(folder)
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(pytest.importorskip(mistral), "resolve_mistral_format", lambda *_, **__: (True, None))
    assert Tokenizer(folder, transformers.MistralConfig()).encode("abc") == [4, 3]


def save_as_notepad_does(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize("named_templates", [False, True])
@pytest.mark.parametrize("file", ["chat_template.jinja", "config.json", "generation_config.json"])
def test_a_bom_changes_nothing(folder, load, file, named_templates):
    if named_templates:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATE)
    save_as_notepad_does(folder / file)
    assert chat(load(folder, skip_tokenizer_init=False)) == ("ab\nc", [4, 5, 3])


def test_a_bom_in_a_template_that_the_caller_read_changes_nothing(folder, load):
    save_as_notepad_does(path := folder / "chat_template.jinja")
    llm = load(folder, skip_tokenizer_init=False)
    assert chat(llm, chat_template=path.read_text(encoding="utf-8")) == ("ab\nc", [4, 5, 3])


@pytest.mark.parametrize(
    "file",
    [
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "tokenizer.json",
    ],
)
def test_a_bom_that_transformers_cannot_read_is_named_with_its_file(folder, file):
    if file == "tokenizer.json":
        Tokenizer(folder).wrapped.save_pretrained(folder)
    save_as_notepad_does(folder / file)
    with pytest.raises(ModelError, match=f"^{file} starts with a byte order mark"):
        Tokenizer(folder)
