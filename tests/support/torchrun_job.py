"""Under torchrun: runs the mixed batch on each checkpoint given, and pickles every rank's results."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(*arguments, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "ENGINE_SHARE_GPU": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *address, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, check=False)


def run_on_two_ranks(device, folders, out):
    """For each rank, the results by folder."""
    job = torchrun(__file__, device, out, *folders)
    assert job.returncode == 0, job.stderr
    return [pickle.loads((out / str(rank)).read_bytes()) for rank in range(2)]


def main(device, out, *folders):
    from oracle import OPTIONS, mixed_batch, prompt

    from engine import LLM, RequestError, SamplingParams

    results = {}
    for folder in folders:
        with LLM(folder, tensor_parallel_size=2, device=device, num_kv_blocks=256, **OPTIONS) as llm:
            greedy = llm.generate(*mixed_batch())
            sampled = llm.generate(prompt(21), SamplingParams(n=2, logprobs=0, ignore_eos=True))
            try:
                disagreement = llm.generate(prompt(5, seed=os.environ["RANK"]))
            except RequestError as error:
                disagreement = str(error)
            results[Path(folder)] = greedy, sampled, disagreement
    Path(out, os.environ["RANK"]).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
