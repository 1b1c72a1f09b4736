import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from server_process import ENDLESS, NAME, Server

CLIENTS, ROUNDS, REQUESTS_A_ROUND = 64, 4, 500
MALFORMED = [{"prompt": [[-1]]}, {"max_tokens": "many"}, {"stop": [""]}, {"logit_bias": {"999": 1}}, {"n": 0}]


def one_request(server, number):
    rng = random.Random(number)
    prompt = rng.choice(["", "A start that many prompts share. " * 3]) + rng.randbytes(rng.randint(1, 60)).hex()
    if number % 20 == 0:
        with server.complete(prompt, stream=True, n=2, **ENDLESS) as stream:
            next(stream)
        return "left"
    if number % 20 == 10:
        with server.send_raw(json.dumps({"model": NAME, "prompt": prompt, "max_tokens": 30_000, "ignore_eos": True})):
            server.complete(max_tokens=0)  # Long enough for the other one to be running.
        return "left"
    if number % 10 == 1:
        with pytest.raises(openai.BadRequestError):
            server.complete(prompt, extra_body=rng.choice(MALFORMED))
        return "refused"
    ask, scores = rng.choice([(server.complete, {"logprobs": 2}), (server.chat, {"logprobs": True})])
    options = {"n": rng.randint(1, 2), "max_tokens": rng.randint(1, 24), "temperature": 1, **rng.choice([{}, scores])}
    options["extra_body"] = {"ignore_eos": True}
    if rng.random() < 0.5:
        *_, reply = ask(prompt, stream=True, stream_options={"include_usage": True}, **options)
    else:
        reply = ask(prompt, **options)
    assert reply.usage.completion_tokens == options["n"] * options["max_tokens"]
    return "answered"


@pytest.mark.slow
def test_a_soak_gives_no_server_error_no_leaked_block_and_flat_memory(tiny_model, template):
    # Few enough blocks that the first round touches them all.
    options = ["--chat-template", template, "--num-kv-blocks", 2000, "--max-num-batched-tokens", 256]
    outcomes, memory = Counter(), []
    with Server(tiny_model, *options) as server, ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            outcomes.update(clients.map(lambda n: one_request(server, n), range(start, start + REQUESTS_A_ROUND)))
            server.wait_until_idle()
            memory.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
        metrics = server.metrics()
        assert "Traceback" not in server.log
    print(f"resident MiB after each round: {memory}")
    assert outcomes == {"answered": 1600, "left": 200, "refused": 200}
    assert not [name for name in metrics if name.startswith("http_responses_total:5")]
    assert metrics["sequences_ended_total:abort"] > 200
    assert memory[-1] - memory[1] < 8, memory
