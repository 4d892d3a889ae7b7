"""Compiled code inside XLA: threads, memory, caches on disk, and faults of LLVM."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralode.native import compile_function, machine, runtime


def smooth(x):
    return jax.lax.fori_loop(0, 20, lambda _, x: (x + jnp.roll(x, 1)) / 2, x)


def test_threads_share_one_function():
    inputs = np.random.default_rng(0).normal(size=(8, 6, 999)).astype("f4")
    tiled = jax.jit(jax.vmap(compile_function(smooth, inputs[0, 0])))
    right = jax.vmap(jax.vmap(smooth))(inputs)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: np.asarray(tiled(inputs[i % 8])), range(400)))
    np.testing.assert_array_equal(found, np.tile(right, (50, 1, 1)))


def test_scratch_is_counted_and_is_not_on_the_stack():
    x = jnp.ones(4_000_000)
    compiled = jax.jit(compile_function(lambda x: smooth(x).max(), x)).lower(x).compile()
    assert x.nbytes <= compiled.memory_analysis().temp_size_in_bytes < 4 * x.nbytes
    assert compiled(x) == 1


@pytest.mark.slow
def test_code_is_freed_but_not_while_it_is_held(monkeypatch):
    monkeypatch.setattr(runtime, "MOST_IDLE", 1)

    def scaling(factor):
        return jax.jit(compile_function(lambda x: x * factor, jnp.ones(3))).lower(jnp.ones(3))

    kept, before = scaling(-2).compile(), len(runtime._programs)
    for factor in range(2, 10):
        assert scaling(factor).compile()(jnp.ones(3))[0] == factor
        gc.collect()
    assert len(runtime._programs) <= before + 3
    assert kept(jnp.ones(3))[0] == -2


def test_a_fault_of_llvm_does_not_end_this_process():
    with pytest.raises(RuntimeError, match=r"LLVM failed.*xla"):
        machine.object_code("not assembly", False)
    assert compile_function(jnp.negative, jnp.ones(5))(jnp.ones(5))[0] == -1


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    options = {"env": os.environ | environment, "text": True, "capture_output": True}
    finished = subprocess.run(command, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_an_export_runs_without_this_library(tmp_path):
    x = jnp.arange(5.0)
    exported = jax.export.export(jax.jit(compile_function(smooth, x)))(x)
    assert runtime.TARGET not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(x), smooth(x))


@pytest.mark.slow
def test_the_persistent_cache_serves_a_fresh_process(tmp_path):
    script = """
import jax, neuralode
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
end = lambda rate: neuralode.solve(lambda t, y: -rate * y, 1.0, [0, 1], throw=False).ys[-1]
slope = jax.jit(jax.grad(end)).lower(1.0)
hits.clear()
print(slope.compile()(1.0), any(hits))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python(script, **cache).split() for _ in range(2))
    assert float(first[0]) == float(second[0]) == pytest.approx(-np.exp(-1), rel=1e-2)
    assert (first[1], second[1]) == ("False", "True")
