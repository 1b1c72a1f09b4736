"""A costly grammar is slow or fails alone. Workers are stopped with signals, so that nothing here depends on speed."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from server_process import wait_until

from engine import GenerationError, RequestError, SamplingParams, StructuredOutputsParams
from engine.text import grammar_program, grammars, guides

LETTERS = "[a-z]{12}"
AMBIGUOUS = "start: e\ne: e e e | e e | C\nC: /./"
# Nearly every letter brings it to a state that it has not seen.
SPRAWLING = "[a-z]*[a-m][a-z]{40}!"


@pytest.fixture
def start(tiny_model, load):
    def make(in_flight=1, *, shared=True, **options):
        engine = (llm := load(tiny_model, skip_tokenizer_init=False, **options))._engine
        engine.limits = engine.limits._replace(steps_in_flight=in_flight)
        engine.guides._ahead, engine.guides.shared = in_flight > 1, shared
        return llm, engine

    return make


@pytest.fixture
def limit(monkeypatch, tmp_path):
    """Runs the program with other constants."""

    def change(**constants):
        lines = "".join(f"{name} = {value}\n" for name, value in constants.items())
        (tmp_path / "program.py").write_text(
            Path(grammar_program.__file__).read_text().replace("_libc = ", f"{lines}_libc = ")
        )
        shutil.copy(Path(grammar_program.__file__).with_name("dead_ends.py"), tmp_path)
        monkeypatch.setattr(grammar_program, "__file__", str(tmp_path / "program.py"))

    return change


def held(regex=None, grammar=None, **fields):
    form = StructuredOutputsParams(regex=regex, grammar=grammar) if regex or grammar else None
    return SamplingParams(**{"max_tokens": 20, "seed": 0, "ignore_eos": True, **fields}, structured_outputs=form)


def add(engine, *form, **fields):
    request = engine.intake.prepare("a", held(*form, **fields))
    request.compile()
    engine.add(request)
    return request


def run(engine, until):
    while not until():
        engine.step()


def texts(request):
    return [completion.parser.text for completion in request.completions]


def program(engine):
    return psutil.Process(engine.intake.grammars._program._process.pid)


def begin_and_stop(engine, **fields):
    """A request in mid-output, and its worker, which answers no more."""
    request = add(engine, LETTERS, **fields)
    run(engine, lambda: len(request.completions[0].tokens) >= 3)
    (worker,) = program(engine).children()
    worker.suspend()
    return request, worker


@pytest.mark.parametrize("in_flight", [1, 2])
def test_others_go_on_while_masks_are_late_and_the_late_request_loses_nothing(start, in_flight):
    fields = {"n": 3, "frequency_penalty": 1, "logprobs": 0}
    expected = start(shared=False)[0].generate("a", held(LETTERS, **fields))[0].outputs
    _, engine = start(in_flight)
    slow, worker = begin_and_stop(engine, **fields)
    plain, other = add(engine), add(engine, "x{9}")
    run(engine, lambda: plain.finished and other.finished)
    assert (len(plain.completions[0].tokens), texts(other), slow.finished) == (20, ["x" * 9], False)
    worker.resume()
    run(engine, lambda: slow.finished)
    assert texts(slow) == [output.text for output in expected]
    assert engine.scheduler.counters.preemptions == 3 * (in_flight - 1)


@pytest.mark.parametrize("first_is_late", [False, True])
def test_drafts_whose_masks_are_late_are_dropped(start, tiny_model, first_is_late):
    expected = start(shared=False)[0].generate("a", held(LETTERS, n=2))[0].outputs
    _, engine = start(2, speculative_config={"model": tiny_model, "num_speculative_tokens": 2})
    engine.scheduler.speculation._trial = 1000
    request, counters = add(engine, LETTERS, n=2), engine.scheduler.counters
    run(engine, lambda: counters.drafted_tokens)
    if not first_is_late:
        wait_until(lambda: engine._gather_masks() or not any(guide.unanswered for guide in engine.guides._started))
    (worker,) = program(engine).children()
    worker.suspend()
    drafted, accepted = counters.drafted_tokens, counters.accepted_tokens
    run(engine, lambda: counters.preemptions == 2)
    assert (counters.drafted_tokens > drafted, counters.accepted_tokens) == (True, accepted)
    worker.resume()
    run(engine, lambda: request.finished)
    assert texts(request) == [output.text for output in expected]


def test_a_lagging_request_leaves_its_seats_to_those_that_wait(start, monkeypatch):
    monkeypatch.setattr(guides, "_LAG_TO_YIELD", 0)
    _, engine = start(max_num_seqs=2)
    slow, worker = begin_and_stop(engine, n=2)
    plain = add(engine, n=2)
    run(engine, lambda: plain.finished)
    worker.resume()
    run(engine, lambda: slow.finished)
    assert all(re.fullmatch(LETTERS, text) for text in texts(slow))


def test_a_lagging_request_fails_when_another_waits_for_a_worker(start, monkeypatch):
    monkeypatch.setattr(guides, "_LAG_TO_FAIL", 0)
    _, engine = start()
    slow, worker = begin_and_stop(engine)
    engine.guides._most_workers = 1
    other = add(engine, "x{9}")
    run(engine, lambda: other.finished)
    assert (texts(other), "waited for its place" in slow.error) == (["x" * 9], True)
    wait_until(lambda: not worker.is_running())


def test_a_workers_death_spares_other_requests_with_the_same_grammar(start):
    _, engine = start()
    first, worker = begin_and_stop(engine)
    second = add(engine, LETTERS)
    worker.kill()
    run(engine, lambda: first.finished and second.finished)
    assert ("could not be followed" in first.error, second.error) == (True, None)


def test_an_aborted_request_and_a_closed_engine_leave_no_process(start):
    llm, engine = start()
    request, worker = begin_and_stop(engine)
    engine.step()
    engine.step()
    engine.end(request, "abort")
    wait_until(lambda: not worker.is_running())
    add(engine, "x")
    processes = [program(engine), *program(engine).children()]
    llm.close()
    assert [each.is_running() for each in processes] == [False, False]


def test_a_mask_that_takes_too_much_cpu_fails_its_request_alone(start, limit):
    limit(CPU_SECONDS=0.1, CPU_SECONDS_A_MASK=0)
    with pytest.raises(GenerationError, match="s of CPU") as caught:
        start(shared=False)[0].generate(
            ["a", "b"], [held(grammar=AMBIGUOUS, n=7, max_tokens=500, min_tokens=500), held("x{9}")]
        )
    assert caught.value.results[1].outputs[0].text == "x" * 9


@pytest.mark.slow
def test_costly_workers_keep_to_half_of_the_cores_and_weigh_less_the_more_they_are(start, limit):
    limit(_FREE_SECONDS=0, _FREE_SECONDS_A_MASK=0)
    _, engine = start()
    half = -(-len(os.sched_getaffinity(0)) // 2)
    requests = [add(engine, grammar=AMBIGUOUS, max_tokens=500, min_tokens=500) for _ in range(8)]

    def demoted():
        floor = min(os.nice(0) + 5, 18) if half < 2 else -20
        return any(each.nice() > floor and len(each.cpu_affinity()) == half for each in program(engine).children())

    run(engine, lambda: any(request.finished for request in requests) or demoted())
    assert demoted()


def test_the_largest_worker_ends_when_all_hold_too_much(start, limit):
    limit(POOLED_BYTES=0)
    _, engine = start()
    small = add(engine, LETTERS)
    with pytest.raises(RequestError, match="GiB"):
        add(engine, grammar="start: " + " | ".join(f'/[a-z]{{{size}}}/ "{size}"~100' for size in range(1, 5000)))
    run(engine, lambda: small.finished)
    assert small.error is None


def test_a_worker_that_empties_its_cache_gives_the_same_masks(start, limit):
    params = held(SPRAWLING, n=2, max_tokens=100, temperature=100, bad_words=["!"])

    def answer():
        llm, engine = start(shared=False)
        return [each.text for each in llm.generate("a", params)[0].outputs], engine.intake.grammars._idle[0].memory

    expected, unbounded = answer()
    limit(OWN_BYTES=0)
    found, bounded = answer()
    assert (found, bounded < unbounded) == (expected, True)


def test_only_a_few_workers_are_kept_and_dead_ones_are_replaced(start, monkeypatch):
    monkeypatch.setattr(grammars, "_IDLE_WORKERS", 2)
    llm, engine = start(shared=False)
    llm.generate(list("abcde"), [held(letter) for letter in "abcde"])
    wait_until(lambda: len(program(engine).children()) == 2)
    for process in (*program(engine).children(), program(engine)):
        process.kill()
    wait_until(lambda: engine.intake.grammars._program.has_ended)
    wait_until(lambda: all(worker.has_news(0) for worker in engine.intake.grammars._idle))
    assert [each.outputs[0].text for each in llm.generate(["a", "b"], [held("e"), held("f")])] == ["e", "f"]


def test_a_slow_compilation_gives_way_when_others_wait(start, monkeypatch):
    monkeypatch.setattr(grammars, "MOST_COMPILING", 1)
    monkeypatch.setattr(grammars, "_CROWDED_SECONDS", 0)
    compiler = start()[1].intake.grammars
    real = grammars.Worker.has_news
    monkeypatch.setattr(grammars.Worker, "has_news", lambda self, wait: self.source[1] != "slow" and real(self, 60))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(compiler.check, ("regex", "slow"))
        wait_until(lambda: not compiler._places._value)
        compiler.check(("regex", "quick"))
        assert "while others waited" in str(slow.exception())
