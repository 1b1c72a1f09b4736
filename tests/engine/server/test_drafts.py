"""Speculation and the emptying of the prefix cache, from the command line."""

import json

import pytest
from server_process import NAME, Server

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_drafts_counts_and_forgets(tiny, tiny_model, ranks):
    config = json.dumps({"model": str(tiny_model), "num_speculative_tokens": 3})
    flags = ["--speculative-config", config, "-tp", ranks, "--num-kv-blocks", 32, "--enable-vllm-metrics"]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    request = {"max_tokens": 20, "temperature": 1, "seed": 0}
    with Server(tiny_model, *flags, variables=variables, launcher=TORCHRUN * (ranks - 1)) as server:
        chunks = server.complete("a" * 20, **request, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == tiny.complete("a" * 20, **request).choices[0].text
        metrics = dict(line.split() for line in server.get("/metrics").text.splitlines() if not line.startswith("#"))
        theirs = f'vllm:spec_decode_num_accepted_tokens_total{{engine="0",model_name="{NAME}"}}'
        assert (
            metrics["pinion_drafted_tokens_total"]
            == metrics["pinion_accepted_tokens_total"]
            == metrics[theirs]
            != "0.0"
        )
        assert server.post("/reset_prefix_cache").status_code == 200
        assert [server.complete("a" * 20).usage.prompt_tokens_details.cached_tokens for _ in "ab"] == [0, 16]


def test_emptying_the_prefix_cache_needs_the_key_and_an_opt_in(tiny):
    response = tiny.post("/reset_prefix_cache")
    assert (response.status_code, "ENGINE_SERVER_DEV_MODE" in response.text) == (404, True)
    assert tiny.post("/reset_prefix_cache", headers={"Authorization": "Bearer wrong"}).status_code == 401
