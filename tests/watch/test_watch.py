import collections
import gc
import itertools
import platform
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KIB, MIB, codes, line_of

import jaxmem
from jaxmem._src.cost import heap
from jaxmem._src.watch import samples, watch

X = jnp.ones(1024)
advance = jax.jit(lambda x: jnp.sin(x) + 1)


def watched(body, steps=20):
    with warnings.catch_warnings(record=True) as caught, jaxmem.watch() as watcher:
        warnings.simplefilter("always")
        for step in range(steps):
            body(step)
            watcher.step()
    return watcher.report(), [str(each.message) for each in caught]


def test_a_history_of_arrays_is_named_with_its_line_and_its_rate():
    history = []

    def body(step):
        history.append(advance(X))

    report, warned = watched(body, 100)
    (finding,) = report.findings
    assert (report.kind, finding.code, finding.bytes) == ("watch", "growing-arrays", X.nbytes)
    assert finding.stack[0].line == line_of(body, "history.append")
    assert ["Memory is full in about" in message for message in warned] == [True]
    assert "f32[1024]" in str(report)


def test_a_history_of_pullbacks():
    history = []
    report, warned = watched(lambda step: history.append(jax.vjp(jnp.sin, X)[1]))
    assert (codes(report), len(warned)) == (["growing-arrays"], 1)
    assert "residuals" in report.findings[0].message


def fresh_closure(step):
    def shifted(x):
        return x + step

    jax.jit(shifted)(X)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (fresh_closure, ["shifted was compiled 20 times", "jax.jit once"]),
        (lambda step: advance(np.ones(2000 + step)), ["<lambda> was compiled 20 times", "pad"]),
    ],
)
def test_recompilation(body, words):
    report, warned = watched(body)
    assert (codes(report), len(warned)) == (["recompilation"], 1)
    assert all(word in report.findings[0].message for word in words)


def test_growth_outside_jax():
    history = []
    report, _ = watched(lambda step: history.append(np.ones(2**23)))
    assert codes(report) == ["growing-process"]
    assert report.findings[0].bytes == pytest.approx(2**26, rel=0.1)


def process_growth(rises, steps=(7, 11, 15, 19)):
    """The findings for a process that rises by so many KiB from each sample to the next."""
    levels = zip(steps, itertools.accumulate(rises, initial=0), strict=True)
    window = [samples.Sample(step, 0, level * KIB, 0, {}, {}, {}) for step, level in levels]
    return [*samples.growing_process(window)]


@pytest.mark.parametrize("rises", [(512, 720, 4000), (872, 1020, 4468), (2812, 300, 2400)])
def test_one_compile_and_some_noise_are_not_growth(rises):
    assert process_growth(rises) == []


@pytest.mark.parametrize(
    ("rises", "steps", "rate"),
    [
        ((1400, 1400, 1400), (7, 11, 15, 19), 350),
        ((2000, 2000, 9000), (7, 11, 15, 19), 500),
        ((2000, 2500, 3000), (800, 1000, 1250, 1550), 10),
    ],
)
def test_a_small_leak_is_found_and_a_compile_does_not_change_its_rate(rises, steps, rate):
    assert [finding.bytes for finding in process_growth(rises, steps)] == [rate * KIB]


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not heap.freed_bytes(),
    reason="only glibc tells what it keeps",
)
def test_the_allocator_tells_what_it_keeps_for_reuse():
    blocks = [np.ones(32 * KIB, np.uint8) for _ in range(2048)]
    before = heap.freed_bytes()
    del blocks[::2]  # the rest pin these pages, so they stay resident
    assert heap.freed_bytes() - before == pytest.approx(32 * MIB, rel=0.2)


def test_growth_that_the_allocator_only_keeps_for_reuse_is_no_leak(monkeypatch):
    kept = []
    monkeypatch.setattr(heap, "freed_bytes", lambda: sum(map(len, kept)))
    report, warned = watched(lambda step: kept.append(b"x" * 4 * MIB))
    assert (report.findings, warned) == ((), [])


def test_a_warning_is_looked_at_again_however_slow_the_machine(monkeypatch):
    slow_clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(watch, "time", slow_clock)
    recent = collections.deque(maxlen=19)
    report, warned = watched(lambda step: recent.append(advance(X)), 45)
    assert (codes(report), len(warned)) == ([], 1)


def test_warm_up_a_steady_loop_and_a_list_of_losses_raise_nothing():
    recent, losses = collections.deque(maxlen=10), []

    def body(step):
        recent.append(advance(np.ones(5000 + min(step, 5), np.float32)))
        losses.append(X.sum())

    report, warned = watched(body, 300)
    assert (report.findings, warned) == ((), [])


@pytest.mark.slow
def test_it_keeps_no_array_and_no_listener():
    listeners = jax._src.monitoring.get_event_duration_listeners()
    with pytest.raises(KeyError), jaxmem.watch() as watcher:
        array = advance(X)
        for _ in range(20):
            watcher.step()
        raise KeyError
    reference = weakref.ref(array)
    del array
    gc.collect()
    assert reference() is None
    assert jax._src.monitoring.get_event_duration_listeners() == listeners
    with pytest.raises(jaxmem.JaxmemError, match="inside the block"):
        watcher.step()


def test_too_few_steps_are_no_all_clear():
    assert "It takes 20" in str(watched(lambda step: None, 5)[0])


def test_arrays_that_only_jits_cache_holds_are_put_down_to_the_recompilation():
    class Environment:
        def __init__(self):
            self.table = jnp.ones((300, 300))

        step = jax.jit(lambda self, x: self.table @ x, static_argnums=0)

    report, _ = watched(lambda step: Environment().step(X[:300]))
    assert codes(report) == ["growing-arrays", "recompilation"]
    assert "jit's cache" in report.findings[0].message
    history = []
    report, _ = watched(lambda step: (fresh_closure(step), history.append(advance(X))))
    assert "Keep float(x)" in report.findings[0].message
