"""`engine run-batch`."""

import json
import random
import resource
import shutil

import pytest
from mutations import mutate_file, mutated_settings, outcomes

from engine.cli import main
from engine.errors import ConfigError
from engine.runner.runner import Runner
from engine.server.batch_files import open_results, read_lines


def line(name, url="/v1/completions", **body):
    body = {"model": "m", "temperature": 0, "ignore_eos": True, "max_tokens": 2, **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


@pytest.fixture
def batch(tiny_model, template, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run(*lines, model=tiny_model, flags=()):
        source.write_text("\r\n".join(lines), encoding="utf-8-sig", errors="surrogateescape")
        options = ["--served-model-name", "m", "--chat-template", template, "--device", "cpu", "--num-kv-blocks", 32]
        status = main(list(map(str, ["run-batch", model, "-i", source, "-o", target, *options, *flags])))
        return status, target.read_text()

    run.source, run.target = source, target
    return run


def rows(text):
    return [json.loads(row) for row in text.splitlines()]


def test_every_line_is_answered_in_its_place(batch):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["x"]}}
    status, text = batch(
        line("long", prompt=["a", "b"], max_tokens=9),
        "{oops",
        "",
        line("chat", "/v1/chat/completions", **chat),
        line("chat", prompt="a"),
        line("hot", prompt="a", temperature=-1),
        line("elsewhere", "/v1/embeddings"),
        line("other", prompt="a", model="n"),
    )
    results = rows(text)
    assert status == 0
    assert [row["custom_id"] for row in results] == ["long", None, "chat", "chat", "hot", "elsewhere", "other"]
    assert [row["response"]["status_code"] for row in results] == [200, 400, 200, 400, 400, 400, 404]
    assert results[0]["response"]["body"]["usage"]["completion_tokens"] == 18
    assert results[2]["response"]["body"]["choices"][0]["message"]["content"] == "x"
    assert results[4]["error"]["message"].startswith("Line 6: temperature")


def test_an_interrupted_batch_keeps_what_it_had_and_goes_on(batch, monkeypatch):
    lines, steps, submit = [line("slow", prompt="a", max_tokens=20), line("quick", prompt="b")], [], Runner.submit

    def interrupted(self, plan):
        steps.append(plan)
        if len(steps) == 9:
            raise KeyboardInterrupt
        submit(self, plan)

    monkeypatch.setattr(Runner, "submit", interrupted)
    status, first = batch(*lines)
    assert (status, [row["custom_id"] for row in rows(first)]) == (130, ["quick"])
    batch.target.write_text(first + first[:50])  # As after a kill in mid-line.
    status, second = batch(*lines)
    assert (status, [row["custom_id"] for row in rows(second)]) == (0, ["slow", "quick"])
    assert second.endswith(first)
    assert batch(line("another", prompt="c")) == (2, second)


def test_answers_of_another_model_or_other_options_are_not_resumed(batch, tiny_model, tmp_path, capsys):
    lines, copy = [line("a", prompt="a"), line("b", prompt="b")], shutil.copytree(tiny_model, tmp_path / "copy")
    _, first = batch(lines[0])
    for flags in (["--dtype", "bfloat16"], ["--seed", 1], ["--max-model-len", 99], ["--reasoning-parser", "qwen3"]):
        assert batch(*lines, flags=flags) == (2, first)
        assert "under other options" in capsys.readouterr().err
    status, both = batch(*lines, model=copy, flags=["--dtype", "float32", "--max-num-seqs", 3])
    assert (status, both.startswith(first), len(rows(both))) == (0, True, 2)
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert batch(*lines, model=copy) == (2, both)
    assert "another model" in capsys.readouterr().err


def test_results_that_record_no_model_still_resume(batch):
    lines = [line("a", prompt="a"), line("b", prompt="b")]
    (result,) = rows(batch(lines[0])[1])
    del result["response"]["body"]["system_fingerprint"]
    batch.target.write_text(json.dumps(result) + "\n")
    status, text = batch(*lines)
    assert (status, rows(text)[0], len(rows(text))) == (0, result, 2)


def test_a_full_disk_keeps_whole_results_and_names_the_folder(batch, capsys):
    lines, limits = [line(name, prompt="a") for name in "abc"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        status, text = batch(*lines)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, len(rows(text)), text[-1]) == (1, 2, "\n")
    assert f"error: Cannot write to {batch.target.parent}: " in capsys.readouterr().err
    assert batch(*lines)[1].startswith(text)


def test_a_file_of_something_else_is_not_overwritten(batch, capsys):
    batch.target.write_text("notes")
    assert batch(line("a", prompt="a")) == (2, "notes")
    assert "Move it" in capsys.readouterr().err


def test_mutated_lines_are_each_answered(batch):
    def mutated(number):
        chance = random.Random(number)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stop": ["x"], "logit_bias": {"3": 1}, "n": 1}
        text = line(str(number), "/v1/chat/completions", **chat) if number % 2 else line(str(number), prompt=[[3, 4]])
        if number % 3:
            return json.dumps(mutated_settings(json.loads(text), chance))
        batch.source.write_text(text)
        mutate_file(batch.source, chance)
        return "".join(batch.source.read_text(errors="surrogateescape").split()) or "{"

    status, text = batch(*map(mutated, range(300)))
    assert (status, len(rows(text))) == (0, 300)
    assert {row["response"]["status_code"] for row in rows(text)} == {200, 400, 404}


def test_a_mutated_file_of_results_is_resumed_or_refused(batch):
    _, text = batch(line("a", prompt="a"), "{oops")
    lines = read_lines(batch.source)

    def attempt(chance):
        batch.target.write_text(text)
        mutate_file(batch.target, chance)
        with open_results(batch.target, lines) as results:
            return len(results.done)

    assert outcomes(range(500), attempt, ConfigError) == {0, 1, "refused"}
