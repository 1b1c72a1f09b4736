"""Hub models with no network, from a cache that holds only some of the repository's files."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub.constants
import pytest
import transformers
from oracle import GREEDY, assert_greedy_match
from tiny_adapters import save_adapter

from engine import LoRARequest, SamplingParams
from engine.errors import EngineError, ModelError

NAME, COMMIT = "example/tiny", "1" * 40


@pytest.fixture
def snapshot(checkpoint, tmp_path_factory, monkeypatch):
    """The repository also has a merges.txt, which was never downloaded."""
    cache = tmp_path_factory.mktemp("hub")  # The client remembers listings by path, and a tmp_path is used again.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = cache / "models--example--tiny"
    folder = shutil.copytree(checkpoint("llama")[0], repository / "snapshots" / COMMIT)
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "c": 3, "ab": 4}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("a", "b")]).save_pretrained(folder)
    names = [*(path.name for path in folder.iterdir()), "merges.txt"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0" * 40} for name in names}}
    for name, text in {"refs/main": COMMIT, f"trees/{COMMIT}.json": json.dumps(tree)}.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    return folder


@pytest.mark.usefixtures("snapshot")
@pytest.mark.parametrize("revision", [None, COMMIT])
def test_files_that_are_not_needed_may_be_absent(checkpoint, load, warned, revision):
    results = load(NAME, revision=revision, skip_tokenizer_init=False).generate("abc", SamplingParams(**GREEDY))
    assert results[0].prompt_token_ids == [4, 3]
    assert_greedy_match(checkpoint("llama")[1], results)
    assert warned() == []


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "additional_chat_templates/tool_use.jinja",
        "chat_template.jinja",
        "generation_config.json",
        "tokenizer_config.json",
    ],
)
def test_a_cache_that_lacks_a_file_that_would_change_the_answers_is_refused(snapshot, load, name):
    listing = snapshot.parents[1] / "trees" / f"{COMMIT}.json"
    tree = json.loads(listing.read_text())
    tree["files"][name] = tree["files"]["config.json"]
    listing.write_text(json.dumps(tree))
    (snapshot / name).unlink(missing_ok=True)
    with pytest.raises(ModelError, match=f"cache lacks the {name.partition('/')[0]}.* of {NAME}"):
        load(NAME, skip_tokenizer_init=False)


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), RuntimeError("IO Error: No space left on device (os error 28)")],
    ids=["python", "xet"],
)
def test_a_full_disk_is_named_with_the_folder_of_downloads(load, monkeypatch, tmp_path, error):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(ModelError, match=f"^The disk of {tmp_path} is full.*another download_dir.$"):
        load(NAME, download_dir=tmp_path)


def test_a_full_temporary_folder_is_named_as_the_ranks_start(checkpoint, load, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").write_bytes(b"1"))
    with pytest.raises(EngineError, match=f"no room for temporary files in {tempfile.gettempdir()}.*TMPDIR"):
        load(checkpoint("llama")[0], tensor_parallel_size=2, device="cpu")


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("config.json", "could not be fetched"),
        ("model.safetensors", "could not be fetched"),
        ("tokenizer.json", "no tok"),
    ],
)
def test_a_refusal_names_the_hub_id_and_not_the_caches_folder(snapshot, load, absent, message):
    (snapshot / absent).unlink()
    with pytest.raises(ModelError, match=f"{NAME}.*{message}") as refusal:
        load(NAME, skip_tokenizer_init=False)
    assert str(snapshot) not in str(refusal.value)


def test_an_adapter_and_its_base_both_come_from_the_hub(snapshot, checkpoint, load):
    repository = snapshot.parents[2] / "models--example--tuned"
    _, oracle = save_adapter(checkpoint("llama")[1], folder := repository / "snapshots" / COMMIT)
    settings = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": NAME}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    params, request = SamplingParams(**GREEDY, max_tokens=2), LoRARequest("tuned", 1, "example/tuned")
    assert_greedy_match(oracle, load("example/tuned", skip_tokenizer_init=False).generate("abc", params))
    assert_greedy_match(oracle, load(NAME, enable_lora=True).generate([[4, 3]], params, lora_request=request))
