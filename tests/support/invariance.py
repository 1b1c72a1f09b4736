"""Runs requests alone and in drawn schedules, and finds the first operator whose results then differ."""

import random
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from engine import LLM, SamplingParams

TOP = 2
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.9, "seed": 5},
    {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "seed": 6},
)
ALONE = {"enforce_eager": True, "enable_prefix_caching": False, "trim_prefill": False, "max_num_seqs": 1}


@dataclass(frozen=True)
class Job:
    prompt: list
    params: SamplingParams
    adapter: object = None


def draw_jobs(rng, longest, adapters=(None,)):
    """Some start alike, for the prefix cache, and they end in different steps."""
    trunk, jobs = rng.choices(range(3, 256), k=longest), []
    for index, length in enumerate([1, 33, longest, *(rng.randrange(2, longest) for _ in range(4))]):
        shared = rng.choice([0, length // 2, length - 1])
        prompt = trunk[:shared] + rng.choices(range(3, 256), k=length - shared)
        params = SamplingParams(**rng.choice(SAMPLING), max_tokens=rng.randrange(6, 20), ignore_eos=True, logprobs=TOP)
        jobs.append(Job(prompt, params, adapters[index % len(adapters)]))
    return jobs


def bits(tokens, entries):
    """Equal floats are equal bits, but for the sign of zero."""
    return [
        (token, {each: entry.logprob for each, entry in row.items()})
        for token, row in zip(tokens, entries, strict=True)
    ]


def run(llm, jobs, known=None):
    """Each job's tokens and their log-probabilities. Those of a job in `known` are scored as part of its prompt."""
    known, scoring = known or {}, SamplingParams(max_tokens=0, prompt_logprobs=TOP)
    prompts = [job.prompt + [token for token, _ in known.get(index, ())] for index, job in enumerate(jobs)]
    params = [scoring if index in known else job.params for index, job in enumerate(jobs)]
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=[job.adapter for job in jobs])
    return [
        bits(result.prompt_token_ids[len(job.prompt) :], result.prompt_logprobs[len(job.prompt) :])
        if index in known
        else bits(result.outputs[0].token_ids, result.outputs[0].logprobs)
        for index, (job, result) in enumerate(zip(jobs, results, strict=True))
    ]


class Trial:
    """Some jobs on one model, and what each gives when it runs alone, in one chunk, with no graph and no trim."""

    def __init__(self, folder, jobs, **options):
        self._folder, self._jobs = folder, jobs
        self._longest = max(len(job.prompt) + job.params.max_tokens for job in jobs)
        self._options = {
            "skip_tokenizer_init": True,
            "batch_invariant": True,
            "max_model_len": self._longest + 1,
        } | options
        self._alone = self._run_alone()

    def check(self, seed):
        """Runs a drawn schedule, and returns the engine's counters."""
        rng, blocks = random.Random(seed), self._longest // 16 + 2
        schedule = {
            "max_num_batched_tokens": rng.choice([self._longest // 12, self._longest // 4, 2 * self._longest]),
            "max_num_seqs": rng.choice([3, 8, 24]),
            "num_kv_blocks": blocks * rng.choice([1, 1, 40]),
            "enable_prefix_caching": rng.random() < 0.8,
            "trim_prefill": rng.random() < 0.8,
            "enforce_eager": rng.random() < 0.2,
        }
        difference, counters = self._run_schedule(seed, schedule)
        assert not difference, f"With {schedule}, {difference}. {self._blame(seed, schedule)}"
        return counters

    def _load(self, options):
        return LLM(self._folder, **self._options | options)

    def _run_alone(self, watcher=None):
        with self._load(ALONE | {"max_num_batched_tokens": self._longest, "num_kv_blocks": self._longest}) as llm:
            self._groups = len(llm.limits.windows)
            with watcher or nullcontext():
                return [run(llm, [job])[0] for job in self._jobs]

    def _run_schedule(self, seed, schedule, watcher=None):
        rng, threads = random.Random(f"order {seed}"), torch.get_num_threads()
        with self._load(schedule | {"num_kv_blocks": schedule["num_kv_blocks"] * self._groups}) as llm:
            try:
                torch.set_num_threads(rng.choice([1, 2]))
                # The second round finds the prefix cache filled, and scores some outputs again.
                for share in (0, 0.5):
                    order = rng.sample(range(len(self._jobs)), len(self._jobs))
                    known = {place: self._alone[index] for place, index in enumerate(order) if rng.random() < share}
                    with watcher or nullcontext():
                        results = run(llm, [self._jobs[index] for index in order], known)
                    for place, index in enumerate(order):
                        for step, pair in enumerate(zip(results[place], self._alone[index], strict=True)):
                            if pair[0] != pair[1]:
                                how = "scored again" if place in known else "generated"
                                return f"token {step} of job {index} is {pair[0]} when {how}, and {pair[1]} alone", None
            finally:
                torch.set_num_threads(threads)
            return None, llm.get_counters()

    def _blame(self, seed, schedule):
        if self._options.get("tensor_parallel_size", 1) > 1:
            return "The operators run in other processes. Try one rank."
        alone, together = _Watcher(), _Watcher()
        self._run_alone(alone)
        self._run_schedule(seed, schedule | {"enforce_eager": True, "trim_prefill": False}, together)
        seen = set().union(*(pieces for _, pieces in alone.results))
        for index, (name, pieces) in enumerate(together.results):
            if not pieces <= seen:
                return f"The first operator that differs is {name}, in call {index}."
        return "No operator differs without graphs, replays and the trim."


class _Watcher(TorchDispatchMode):
    """Notes every result in pieces of rows. A piece that no job made alone is a difference, whichever job it is of."""

    PIECE = 8  # Rows are split and joined only at multiples of this.
    KEPT = ("k_cache", "v_cache", "states", "pool")  # These hold more than a step's rows.

    def __init__(self):
        super().__init__()
        self.results = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.is_view or "empty" in func.name():
            return result
        pairs = zip(args, func._schema.arguments, strict=False)
        for tensor in (result, *(value for value, spec in pairs if spec.is_write and spec.name not in self.KEPT)):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dim() > 1:
                rows = tensor.flatten(1).float()
                pieces = F.pad(rows, (0, -rows.shape[1] % self.PIECE)).reshape(-1, self.PIECE)
                self.results.append((func.name(), set(map(hash, map(tuple, pieces.tolist())))))
        return result
