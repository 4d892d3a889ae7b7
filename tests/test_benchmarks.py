"""The benchmarks' method, without their timings."""

import jax
import pytest

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, OURS


def test_ladder_stops_at_the_loosest_accurate_tolerance():
    rungs = measure.climb(lambda rtol: ([1 + rtol / 5], 0), measure.flat([1.0]), 1e-3)
    assert rungs[-1].rtol == pytest.approx(10**-2.5)


@pytest.mark.usefixtures("x64")
def test_diffrax_solves_the_same_workload():
    work = measure.workload("ragged").astype("float64")
    ours, theirs = (
        jax.jit(measure.runner(x, work, "per-sample", "gradient"))(work.params, work.y0, 1e-7)[0]
        for x in (OURS, DIFFRAX[0].fit_to(63))
    )
    assert measure.relative_error(ours, measure.flat(theirs)) < 1e-5
