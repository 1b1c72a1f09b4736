"""Threads, `LLM.stream` and `AsyncLLM` on one engine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
from oracle import OPTIONS, prompt
from server_process import wait_until

from engine import AsyncLLM, EngineError, RequestError, RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine.runner.runner import Runner


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **fields)


def tokens(llm, seed, count=4):
    return llm.generate(prompt(5, seed), greedy(count))[0].outputs[0].token_ids


@pytest.fixture
def llm(checkpoint, load):
    return load(checkpoint("llama")[0])


def before_each_step(monkeypatch, action):
    """Returns the list that gets each step's plan."""
    plans, submit = [], Runner.submit
    monkeypatch.setattr(
        Runner, "submit", lambda self, plan: (plans.append(plan), action(len(plans)), submit(self, plan))
    )
    return plans


def test_calls_from_threads_share_their_steps(llm, monkeypatch):
    expected, engine = [tokens(llm, seed) for seed in range(6)], llm._engine

    def await_the_others(step):
        wait_until(lambda: step > 1 or len(engine.streams) + engine._inbox.qsize() == 6)

    plans = before_each_step(monkeypatch, await_the_others)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda seed: tokens(llm, seed), range(6))) == expected
    assert len(plans) <= 6


def test_an_interrupted_call_costs_another_threads_nothing(llm, monkeypatch):
    expected, other = tokens(llm, 1, 9), []

    def act(step):
        if step == 1:
            other.append(pool.submit(tokens, llm, 1, 9))
            wait_until(llm._engine._inbox.qsize)
        if step == 5:
            assert threading.current_thread() is threading.main_thread()
            raise KeyboardInterrupt

    before_each_step(monkeypatch, act)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        tokens(llm, 0, 99)
    assert other[0].result() == expected == tokens(llm, 1, 9)
    assert not llm._engine.busy


def test_a_second_ctrl_c_during_the_recovery_leaves_the_engine_usable(llm, monkeypatch):
    def interrupt(step):
        if step == 3:
            raise KeyboardInterrupt

    def rewind_fails_once(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    expected = tokens(llm, 1, 9)
    before_each_step(monkeypatch, interrupt)
    other = llm._engine.intake.prepare(prompt(5, 1), greedy(9))
    llm._engine.submit([other])
    results = llm.stream(prompt(5), greedy(99))
    monkeypatch.setattr(llm._engine.intake, "rewind", rewind_fails_once)
    with pytest.raises(KeyboardInterrupt):
        next(results)
    assert tokens(llm, 1, 9) == expected == other.completions[0].tokens


def test_stream_yields_results_as_they_finish_and_keeps_them_through_ctrl_c(llm, monkeypatch):
    def interrupt(step):
        if step == 10:
            raise KeyboardInterrupt

    expected, results = tokens(llm, 2, 2), []
    before_each_step(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        results.extend(llm.stream([prompt(5, seed) for seed in range(3)], [greedy(5), greedy(99), greedy(2)]))
    assert ([result.index for result in results], results[0].outputs[0].token_ids) == ([2, 0], expected)


def test_leaving_a_stream_aborts_the_rest(llm, monkeypatch):
    plans = before_each_step(monkeypatch, lambda _: None)
    for _ in llm.stream([prompt(5), prompt(6)], [greedy(1), greedy(400)]):
        break
    tokens(llm, 0)
    assert (len(plans) < 9, llm._engine.busy) == (True, False)


def test_a_stream_that_is_first_read_after_closing_says_so(llm):
    results = llm.stream(prompt(5), greedy(1))
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        next(results)


def run_async(tiny_model, device, main, **more):
    async def around():
        options = OPTIONS | {"skip_tokenizer_init": False, "num_kv_blocks": 2048}
        async with AsyncLLM(tiny_model, device=device, **options, **more) as llm:
            await main(llm)

    asyncio.run(around())


def test_async_results_grow_or_add_up_to_the_same_text(tiny_model, device):
    async def main(llm):
        async def collect(kind):
            params = greedy(200, output_kind=kind, logprobs=0)
            return [result.outputs[0] async for result in llm.generate("Hi", params)]

        growing, pieces, (final,) = await asyncio.gather(*map(collect, RequestOutputKind))
        assert growing[-1] == final
        assert all(final.text.startswith(output.text) for output in growing)
        assert "".join(piece.text for piece in pieces) == final.text
        assert [token for piece in pieces for token in piece.token_ids] == final.token_ids
        assert [entry for piece in pieces for entry in piece.logprobs] == final.logprobs
        assert pieces[-1].cumulative_logprob == final.cumulative_logprob

    run_async(tiny_model, device, main, batch_invariant=True)  # The three may join in different steps.


def test_an_async_engine_empties_its_prefix_cache(tiny_model, device):
    async def main(llm):
        async def cached():
            return [result async for result in llm.generate("a" * 20, greedy(1))][-1].num_cached_tokens

        assert [await cached(), await cached(), await llm.reset_prefix_cache(), await cached()] == [0, 16, True, 0]

    run_async(tiny_model, device, main)


def test_cancelling_aborting_and_closing_end_an_async_request(tiny_model, device):
    async def main(llm):
        async def consume(started, name):
            async with aclosing(llm.generate("Hi", greedy(30_000), name)) as results:
                async for result in results:  # noqa: B007
                    started.set()
            return result

        async def begin(name):
            task = asyncio.create_task(consume(started := asyncio.Event(), name))
            await started.wait()
            return task

        cancelled = await begin("a")
        (request,) = llm._engine.streams
        with pytest.raises(RequestError, match="still running"):
            await anext(llm.generate("Hi", greedy(1), "a"))
        cancelled.cancel()
        await asyncio.to_thread(wait_until, lambda: not llm._engine.busy)
        assert request.completions[0].finish_reason == "abort"

        aborted = await begin("a")
        await llm.abort("a")
        assert ((await aborted).request_id, aborted.result().outputs[0].finish_reason) == ("a", "abort")

        orphan = await begin("b")
        llm.shutdown()
        for call in (orphan, anext(llm.generate("Hi"))):
            with pytest.raises(EngineError, match="closed"):
                await call

    run_async(tiny_model, device, main)


def test_an_abort_that_comes_before_the_prompt_is_tokenised_still_counts(tiny_model, device):
    async def main(llm):
        params = greedy(2000, output_kind=RequestOutputKind.FINAL_ONLY)
        call = asyncio.ensure_future(anext(llm.generate("Hi", params, "a")))
        await asyncio.sleep(0)  # The call runs until it waits for its prompt's tokens.
        await llm.abort("a")
        assert (await call).outputs[0].finish_reason == "abort"

    run_async(tiny_model, device, main)


def test_closing_ends_an_async_request_whose_grammar_is_still_to_be_compiled(tiny_model, device):
    async def main(llm):
        params = greedy(1, structured_outputs=StructuredOutputsParams(regex="a"))
        call = asyncio.ensure_future(anext(llm.generate("Hi", params)))
        await asyncio.sleep(0)  # The call runs until it waits for its prompt's tokens.
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            await call

    run_async(tiny_model, device, main)
