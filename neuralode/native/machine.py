"""This processor, and the way from LLVM's text to code that runs on it."""

import functools
import itertools
import logging
import os
import pickle
import queue
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm

from neuralode.native import generator

FEATURES = llvm.get_host_cpu_features()
VECTOR_BYTES = 64 if FEATURES.get("avx512f") else 32 if FEATURES.get("avx") else 16
ACCUMULATORS = 24 if FEATURES.get("avx512f") or FEATURES.get("neon") else 12  # vectors of a product
MOST_IN_REGISTERS = max(VECTOR_BYTES // 2, 16)  # entries of an array
CORES = os.cpu_count() or 1

_numbers = itertools.count()
_generators: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()  # those that are idle


def object_code(text: str, optimise: bool) -> bytes:
    """Should LLVM fail on this processor's vector instructions, it gets to do without them."""
    for for_host in (True, False):
        try:
            process = _generators.get_nowait()
        except queue.Empty:
            process = _start_generator()
        assert process.stdin and process.stdout
        try:
            pickle.dump((text, 2 * optimise, for_host), process.stdin)
            process.stdin.flush()
            code = pickle.load(process.stdout)
        except (EOFError, OSError):
            complaint = process.communicate()[1].decode(errors="replace")
            logging.getLogger(__name__).info("LLVM failed: %s", complaint)
        else:
            _generators.put(process)
            return code
    raise RuntimeError(f"LLVM failed, so use backend='xla': {complaint[-1000:]}")


def _start_generator() -> subprocess.Popen:
    """It ends when its input closes. In a session of its own, Ctrl-C does not reach it."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # Not all of sys.path, where a user's own file could hide a standard module.
    environment = os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])}
    command = [sys.executable, "-P", generator.__file__]
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)  # type: ignore[call-overload]


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(generator.target(0, True), use_jit_link=True)


def load(objects: list[bytes], *names: str) -> llvm.ResourceTracker:
    """The addresses of `names`. The code is freed together with the result."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name in names:
        builder.export_symbol(name)
    return builder.link(_linker(), f"program{next(_numbers)}")
