import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from tiny_models import VOCAB

import engine
from engine import LLM, SamplingParams
from engine.bench.workloads import WORKLOADS, Workload
from engine.cli import main
from engine.loop.core import Engine


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./no-such-model", "Hi"], "not a folder"),
        (["generate", "any", "Hi", "--top-p", "2"], "top_p must be"),
        (["generate", "any", "Hi", "--dtype", "int4"], "dtype must be one of auto, float32"),
        (["bench", "any", "--repeats", "0"], "--repeats must be"),
        (["bench", "any", "--frequency-penalty", "3"], "frequency_penalty must be"),
    ],
)
def test_bad_input_is_one_message_and_status_2(capsys, arguments, message):
    assert main(arguments) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.startswith("error: ")
    assert message in captured.err


@pytest.mark.parametrize("command", [["generate", "{}", "Hi"], ["serve", "{}"]], ids=lambda command: command[0])
def test_a_refusal_suggests_no_option_that_the_command_lacks(checkpoint, capsys, monkeypatch, command):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    folder = checkpoint("llama")[0]
    assert main([word.format(folder) for word in command] + ["--port", "0"] * (command[0] == "serve")) == 2
    message = capsys.readouterr().err
    assert f"error: Cannot load {folder}: It has no tokenizer" in message
    assert message.endswith("Download the whole model.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "to run on random ones, use --load-format dummy."),
        (["--max-model-len", "513"], "--max-model-len is 513, but"),
        (["--num-kv-blocks", "8", "--gpu-memory-utilization", "0.5"], "--gpu-memory-utilization and --num-kv-blocks"),
    ],
)
def test_a_refusal_spells_options_as_flags(edited, capsys, arguments, message):
    folder = edited("llama")
    (folder / "model.safetensors").unlink()
    assert main(["bench", str(folder), "--device", "cpu", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_generate_takes_what_it_is_not_given_from_the_model(edited, capsys):
    folder = edited("llama")
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCAB)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)

    def printed(*options):
        assert main(["generate", str(folder), "w9", "--device", "cpu", "--num-kv-blocks", "8", *options]) == 0
        return capsys.readouterr().out

    plain, penalised = printed(), printed("--repetition-penalty", "2")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 2.0, "top_k": 1}')
    assert printed() == printed("--seed", "1") == penalised != plain
    assert printed("--repetition-penalty", "1") == plain
    stop = plain.split()[2]
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [stop]}))
    assert printed() == plain.partition(stop)[0] + "\n"


def test_an_unbuilt_checkout_that_hides_the_installed_package_is_named(tmp_path):
    installed = Path(engine.__file__).parent
    shutil.copytree(installed, tmp_path / "engine", ignore=shutil.ignore_patterns("lib", "__pycache__"))
    variables = os.environ | {"PYTHONPATH": str(installed.parent)}
    command = [sys.executable, "-c", "from engine.installation import build_record; build_record.read()"]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"checkout {tmp_path / 'engine'} hides the installed package {installed}." in result.stderr


def test_a_misspelt_flag_shows_the_commands_own_flags(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "any", "Hi", "--max-token", "3"])
    usage, message = capsys.readouterr().err.split("error: ")
    assert "--max-tokens N" in usage
    assert "--max-token 3" in message


def test_the_help_states_the_limits_that_an_engine_gets(checkpoint, capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    with LLM(checkpoint("llama")[0], device="cpu", skip_tokenizer_init=True) as llm:
        assert f"sequences in one step (default: {llm.limits.max_num_seqs})" in text
        assert f"tokens in one step (default: {llm.limits.max_num_batched_tokens}," in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--port", "1", "--port=2"],
        ["-tp", "1", "--tensor_parallel_size", "2"],
        ["--enforce-eager", "--no-enforce-eager"],
        ["--hf-overrides", '{"a": 1}', "--hf-overrides", '{"b": 2}'],
        ["--hf-overrides", '{"a": 1, "a": 2}'],
        ["--config", "a.yaml", "--config", "b.yaml"],
        ["--model", "a", "--model", "b"],
    ],
)
def test_a_repeated_option_is_not_dropped(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags])
    assert " twice" in capsys.readouterr().err.splitlines()[-1]


def test_repeated_lists_add_up_and_replace_those_of_a_config(tmp_path, monkeypatch, capsys):
    got, config = [], tmp_path / "config.yaml"
    monkeypatch.setattr("engine.cli.serve.run", lambda args: got.append(args) or 0)
    config.write_text("api-key: [old]\nport: 1\nserved_model_name: [n]")
    main(["serve", "m", "--config", str(config), "--api-key", "a", "--api-key", "b", "--port", "2", "--port", "2"])
    assert (got[0].api_key, got[0].port, got[0].served_model_name) == (["a", "b"], 2, ["n"])
    for text in ("port: 1\nport: 2", "max_model_len: 1\nmax-model-len: 2"):
        config.write_text(text)
        assert main(["serve", "m", "--config", str(config)]) == 2
        assert " twice" in capsys.readouterr().err


def test_a_full_disk_under_standard_output_is_one_line():
    printing = "import sys, engine.cli as c; c.doctor.run = lambda _: print('a'); sys.exit(c.main(['doctor']))"
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-c", printing], stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.split(": ")[1]) == (1, "Cannot write to standard output (/dev/full)")


def test_a_reader_that_leaves_early_gets_no_traceback():
    command = [sys.executable, "-m", "engine", "doctor"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 141


def test_bench_gives_its_requests_the_dummy_adapters_in_turn(edited, capsys, monkeypatch):
    adapters, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, request: adapters.append(request.adapter) or add(self, request))
    monkeypatch.setitem(WORKLOADS, "cpu-batch", Workload(4, (4, 4), (2, 2)))
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-batch", "--dummy-loras", "2"]
    assert main(["bench", str(edited("llama", vocab_size=10_001)), *arguments]) == 0
    assert "with 2 adapter(s)" in capsys.readouterr().out
    first, second, *rest = (adapter.digest for adapter in adapters[-4:])
    assert first != second
    assert rest == [first, second]
    assert len(adapters[-1].factors) == 3 * 7


def test_bench_reports_a_median_within_its_spread(edited, capsys):
    folder = edited("llama", vocab_size=10_001)
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-decode", "--json"]
    assert main(["bench", str(folder), *arguments]) == 0
    row = json.loads(capsys.readouterr().out)["workloads"]["cpu-decode"]
    assert 0 < row["lowest"] <= row["median"] <= row["highest"]
    assert row["bandwidth_share"] > 0


def test_bench_does_not_call_a_cpus_measured_read_rate_its_bandwidth(edited, capsys):
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-decode", "--repeats", "1"]
    assert main(["bench", str(edited("llama", vocab_size=10_001)), *arguments]) == 0
    assert "% of the rate at which torch reads memory (" in capsys.readouterr().out


def test_bench_gives_its_sampling_options_to_every_request_and_names_them(edited, monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, "cpu-batch", Workload(2, (4, 4), (3, 3)))
    calls, generate = [], LLM.generate
    monkeypatch.setattr(LLM, "generate", lambda *given, **named: calls.append(given[2]) or generate(*given, **named))
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-batch", "--repeats", "1"]
    sampling = ["--top-p", "0.9", "--presence-penalty", "1", "--request-seed", "0", "--logprobs", "2"]
    assert main(["bench", str(edited("llama", vocab_size=10_001)), *arguments, *sampling]) == 0
    assert (
        calls[-1]
        == [SamplingParams(top_p=0.9, presence_penalty=1, seed=0, logprobs=2, max_tokens=3, ignore_eos=True)] * 2
    )
    assert "sampling: temperature=1.0, top_p=0.9, presence_penalty=1.0, seed=0, logprobs=2" in capsys.readouterr().out


def test_bench_finds_a_workloads_prefix_cached_and_nothing_else(edited, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "cpu-batch", Workload(2, (20, 20), (2, 2), prefix_length=32))
    results, generate = [], LLM.generate
    monkeypatch.setattr(LLM, "generate", lambda *args, **named: results.append(generate(*args, **named)) or results[-1])
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-batch", "--repeats", "1"]
    assert main(["bench", str(edited("llama", vocab_size=10_001)), *arguments]) == 0
    assert [[each.num_cached_tokens for each in batch] for batch in results if len(batch) == 2] == [[32, 32]] * 2


def test_a_workloads_seed_changes_its_ids_and_not_its_lengths():
    first, second = (WORKLOADS["gpu-batch"].jobs(seed) for seed in (0, 1))
    assert [(len(job.prompt), job.output_length) for job in first] == [(len(p), length) for p, length in second]
    assert first[0].prompt != second[0].prompt


def test_chat_keeps_a_conversation_until_it_is_cleared(caller_model, capsys, monkeypatch):
    prompts, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, request: (prompts.append(request.prompt), add(self, request)))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"One\n\n{'x' * 600}\nTwo\n/clear\nThree\n/exit\nFour\n"))
    options = ["--system-prompt", "S", "--max-tokens", "4", "--temperature", "0", "--max-model-len", "512"]
    assert main(["chat", str(caller_model), "--device", "cpu", *options]) == 0
    captured = capsys.readouterr()
    assert captured.out == "Looking.\n\n" * 3
    assert ("Two cities." in captured.err, "/clear starts afresh" in captured.err) == (True, True)
    assert prompts[1:] == ["[system]S[user]One[assistant]Looking.\n[user]Two<go>", "[system]S[user]Three<go>"]


def test_bench_holds_every_request_to_its_schema(tiny_model, capsys, monkeypatch):
    texts, generate = [], LLM.generate

    def noting(*arguments, **options):
        results = generate(*arguments, **options)
        texts.append(results[0].outputs[0].text)
        return results

    monkeypatch.setattr(LLM, "generate", noting)
    monkeypatch.setattr("engine.bench.workloads.HIGHEST_ID", 200)
    monkeypatch.setattr("engine.bench.offline.memory_bandwidth", lambda _: 1e9)
    options = ["--device", "cpu", "--workload", "cpu-decode", "--repeats", "1", "--num-kv-blocks", "32"]
    assert main(["bench", str(tiny_model), *options, "--json-schema"]) == 0
    assert "with a JSON schema" in capsys.readouterr().out
    assert [text[:7] for text in texts[1:]] == ['[{"id":'] * 2
