"""How long short requests and running streams wait while one long prompt is read, through AsyncLLM."""

import argparse
import asyncio
import itertools
import statistics
import time

from engine import AsyncLLM, SamplingParams
from engine.bench.workloads import Workload

STREAMS, SHORT_PROMPT, SECONDS_APART = 8, 128, 0.25
_seeds = itertools.count()


async def stream(llm: AsyncLLM, prompt_length: int, max_tokens: int, times: list[float]) -> list[float]:
    """Appends the time of the call to `times`, and then that of each result."""
    (job,) = Workload(1, (prompt_length, prompt_length), (1, 1)).jobs(next(_seeds))
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    times.append(time.perf_counter())
    async for _ in llm.generate({"prompt_token_ids": job.prompt}, params):
        times.append(time.perf_counter())
    return times


async def measure(model: str, prompt_length: int) -> None:
    async with AsyncLLM(model, load_format="dummy", skip_tokenizer_init=True) as llm:
        await stream(llm, prompt_length // 8, 8, [])
        running: list[list[float]] = [[] for _ in range(STREAMS)]
        streams = [asyncio.create_task(stream(llm, SHORT_PROMPT, prompt_length, times)) for times in running]
        while min(map(len, running)) < 16:
            await asyncio.sleep(SECONDS_APART)
        long, short = asyncio.create_task(stream(llm, prompt_length, 1, [])), []
        while not (await asyncio.wait([long], timeout=SECONDS_APART))[0]:
            short.append(asyncio.create_task(stream(llm, SHORT_PROMPT, 1, [])))
        waits = [first - start for start, first in await asyncio.gather(*short)]
        for task in streams:
            task.cancel()
    start, end = long.result()
    gaps = [after - before for times in running for before, after in itertools.pairwise(times) if start < after < end]
    print(f"the long prompt's first token: {end - start:.2f} s")
    for name, values in (("a short request's first token", waits), ("a running stream's gaps", gaps)):
        print(f"{name}: median {statistics.median(values):.2f} s, longest {max(values):.2f} s, of {len(values)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("model", help="a folder with a config.json; the weights are random")
    parser.add_argument("--prompt-length", type=int, default=120_000, metavar="N")
    args = parser.parse_args()
    asyncio.run(measure(args.model, args.prompt_length))


if __name__ == "__main__":
    main()
