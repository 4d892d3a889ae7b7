"""Checks XLA's memory figure against the growth of a fresh process's peak resident size."""

import resource
import shlex
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, OURS


def resident_rows(quick: bool) -> Iterator[dict[str, Any]]:
    for name in ["ours"] if quick else ["ours", "diffrax"]:
        # Through a shell, or the child would inherit this process's peak.
        command = shlex.join([sys.executable, "-m", __name__, name]) + "; exit $?"
        printed = subprocess.check_output(command, shell=True, text=True)
        analysed, grown = (int(x) / 1e6 for x in printed.split())
        yield {"wide, per-sample": name, "XLA's MB": analysed, "peak resident growth MB": grown}


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    contender = OURS if sys.argv[1] == "ours" else DIFFRAX[0].fit_to(16)
    work = measure.workload("wide").astype(np.float32)
    run = measure.runner(contender, work, "per-sample", "gradient")
    program = measure.compiled(run, work.params, work.y0, 1e-3)
    before = _peak_bytes()
    program.call()
    print(program.memory_bytes, _peak_bytes() - before)
