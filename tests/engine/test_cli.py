import json

import pytest

from engine.bench.workloads import WORKLOADS
from engine.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./no-such-model", "Hi"], "not a folder"),
        (["generate", "any", "Hi", "--top-p", "2"], "top_p must be"),
        (["generate", "any", "Hi", "--dtype", "int4"], "dtype must be one of auto, float32"),
        (["bench", "any", "--repeats", "0"], "--repeats must be"),
    ],
)
def test_bad_input_is_one_message_and_status_2(capsys, arguments, message):
    assert main(arguments) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.startswith("error: ")
    assert message in captured.err


def test_bench_reports_a_median_within_its_spread(edited, capsys):
    folder = edited("llama", vocab_size=10_001)
    arguments = ["--load-format", "dummy", "--device", "cpu", "--workload", "cpu-decode", "--json"]
    assert main(["bench", str(folder), *arguments]) == 0
    row = json.loads(capsys.readouterr().out)["workloads"]["cpu-decode"]
    assert 0 < row["lowest"] <= row["median"] <= row["highest"]
    assert row["bandwidth_share"] > 0


def test_a_workloads_seed_changes_its_ids_and_not_its_lengths():
    first, second = (WORKLOADS["gpu-batch"].jobs(seed) for seed in (0, 1))
    assert [(len(job.prompt), job.output_length) for job in first] == [(len(p), length) for p, length in second]
    assert first[0].prompt != second[0].prompt
