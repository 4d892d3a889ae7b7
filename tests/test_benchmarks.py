"""The benchmarks' method, without their timings."""

import jax
import pytest

from benchmarks import measure
from benchmarks.contenders import DIFFRAX, OURS
from benchmarks.race import Entrant, Referee


def test_ladder_stops_at_the_loosest_accurate_tolerance():
    def solve(rtol):
        if rtol > 0.05:
            raise RuntimeError("out of steps")
        return [1 + rtol / 5], 0

    rungs = measure.climb(lambda rtol: measure.Compiled(solve, (rtol,)), measure.flat([1.0]), 1e-3)
    assert [x.rtol for x in rungs] == pytest.approx([10**-1.5, 1e-2, 10**-2.5])


def test_a_peer_that_cannot_be_compiled_is_not_counted_as_inaccurate():
    def program_at(rtol):
        raise ValueError("wrongly set up")

    with pytest.raises(ValueError, match="wrongly set up"):
        measure.climb(program_at, measure.flat([1.0]), 1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_diffrax_solves_the_same_workload():
    work = measure.workload("ragged").astype("float64")
    ours, theirs = (
        jax.jit(measure.runner(x, work, "per-sample", "gradient"))(work.params, work.y0, 1e-7)[0]
        for x in (OURS, DIFFRAX[0].fit_to(63))
    )
    assert measure.relative_error(ours, measure.flat(theirs)) < 1e-5


def test_a_race_keeps_searches_but_checks_and_times_afresh(tmp_path, monkeypatch):
    def entrant(name, bias):
        return Entrant(name, name, lambda rtol, _: measure.Compiled(lambda: ([1 + bias * rtol], 0)))

    def race(bias):
        entrants = [entrant("ours", 0.2), entrant("peer", bias), entrant("wrong", 1e9)]
        return Referee(tmp_path).race("title", entrants, measure.flat([1.0]), 1e-3)

    monkeypatch.setattr(measure, "interleaved_seconds", lambda calls: [1.0] * len(calls))
    assert [row.get("rtol") for row in race(0.02)] == pytest.approx([10**-2.5, 10**-1.5, None])
    assert race(0.002)[1]["rtol"] == pytest.approx(10**-1.5)
    assert race(2)[1]["rtol"] == pytest.approx(10**-3.5)
