"""Finding where a step first crosses a surface: an event's condition, or a switch in the field.

Each surface has a `gap`, which is positive on the side on which the step starts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from neuralode.core.batch import select
from neuralode.core.problem import PerSample, Problem

# Where in an interval the gaps are sampled. Unevenly, so that no oscillation looks like a slow one.
NODES = np.array([0.071, 0.163, 0.239, 0.342, 0.409, 0.513, 0.578, 0.671, 0.757, 0.829, 0.927, 1])
MOST_TURNS = 3  # of a gap within a step; any more and a crossing could hide between the nodes
# Once a crossing is bracketed, the nodes lie on both sides of the secant's guess, this far from it.
NEAR_GUESS = np.array([-3e-2, -1e-3, -2e-5, -1e-7, 0, 1e-7, 2e-5, 1e-3, 3e-2])
STEEPENING = 1.5  # a gap may be this much steeper between two nodes than beside them
NARROWEST_DIP = (
    1e-5  # as a part of the step; a gap that only touches zero would need no end of them
)
MOST_ROUNDS = 60


class Probe(NamedTuple):
    """The surfaces at one time a sample, or at several along a first axis."""

    t: Float[Array, "*nodes samples"]
    gaps: Float[Array, "*nodes samples surfaces"]
    crossed: Bool[Array, "*nodes samples surfaces"]


# From times, and the largest gaps before them, to the probes there.
Look = Callable[[Array, Array], Probe]


class Bracket(NamedTuple):
    """Nothing is crossed up to `before`. The next round samples from there to `until`."""

    before: Probe
    until: PerSample
    limit: Probe  # the earliest that is known to be crossed, or else the end of the step
    widest: Float[Array, "samples surfaces"]  # the largest gap up to `before`
    turns: PerSample
    searching: Bool[Array, " samples"]
    rounds: Array


def first_crossing(
    problem: Problem,
    look: Look,
    start: Probe,
    end: PerSample,
    noise: Array,
    sharp: np.ndarray,
    wanted: Array,
) -> Bracket:
    """Narrow `before` and `limit` onto the first crossing of each `wanted` sample, if it has one.

    Gaps are known to within `noise`. A `sharp` surface is located to the rounding of time, and the
    others to within the tolerance.
    """
    h = end - start.t

    def narrow(search: Bracket) -> Bracket:
        before, until, limit = search[:3]
        bracketed = limit.crossed.any(axis=1) & (until == limit.t)
        nodes = jnp.where(bracketed, _around_guess(before, limit), NODES.astype(h.dtype)[:, None])
        soonest = jnp.maximum(jnp.nextafter(before.t, jnp.inf), jnp.finfo(h.dtype).tiny ** 0.5)
        times = jnp.clip(before.t + nodes * (until - before.t), soonest, until).at[-1].set(until)
        probes = look(times, search.widest)
        # Rounding must not undo a crossing that has been seen.
        last = select(bracketed, limit, jax.tree.map(lambda x: x[-1], probes))
        probes = jax.tree.map(
            lambda a, b, c: jnp.concatenate([a[None], b[:-1], c[None]]), before, probes, last
        )
        hits = probes.crossed[1:].any(axis=2)
        wide = (until - before.t > NARROWEST_DIP * h + 32 * problem.eps * until) & ~bracketed
        # A gap that is leaving its surface looks like the far side of a dip.
        leaving = (before.t == start.t)[:, None] & (before.gaps <= 0.01 * probes.gaps[1] + noise)
        flagged = hits | (_dips(probes.gaps, noise, leaving) & wide)
        index = jnp.where(flagged.any(axis=0), jnp.argmax(flagged, axis=0), len(NODES))

        def at(i: Array) -> Probe:
            rows = jnp.minimum(i, len(NODES)), jnp.arange(len(h))
            return jax.tree.map(lambda x: x[rows], probes)

        before, after = at(index), at(index + 1)
        limit = select(after.crossed.any(axis=1), after, limit)
        until = jnp.where(flagged.any(axis=0), after.t, limit.t)
        passed = (jnp.arange(len(NODES) + 1)[:, None] <= index)[..., None]
        widest = jnp.maximum(search.widest, jnp.max(probes.gaps, 0, where=passed, initial=0))
        turns = jnp.where(search.rounds == 0, _turns(probes.gaps, noise), search.turns)

        closeness = jnp.where((limit.crossed & sharp).any(axis=1), 0, 1e-2 * problem.rtol[:, 0] * h)
        close = limit.t - before.t <= closeness + problem.eps * (2 * limit.t + 1e-3 * h)
        new = before, until, limit, widest, turns, ~close & (turns <= MOST_TURNS)
        return Bracket._make([*select(search.searching, new, search[:-1]), search.rounds + 1])

    # A switch that has waited for another is crossed from the start, if only for a moment.
    soon = jnp.minimum(start.t + problem.eps * (start.t + 1e-3 * h), end)
    until = jnp.where(start.crossed.any(axis=1), soon, end)
    start = start._replace(crossed=jnp.zeros_like(start.crossed))
    search = Bracket(start, until, start._replace(t=end), start.gaps, 0 * h, wanted, jnp.int32(0))
    search = jax.lax.while_loop(
        lambda x: x.searching.any() & (x.rounds < MOST_ROUNDS), narrow, search
    )
    # A search that has run out of rounds has met a gap too rough for the step.
    return search._replace(turns=jnp.where(search.searching, 2 * MOST_TURNS, search.turns))


def _around_guess(before: Probe, after: Probe) -> Float[Array, "nodes samples"]:
    secants = jnp.nan_to_num(before.gaps / (before.gaps - after.gaps))
    guess = jnp.clip(jnp.min(secants, axis=1, initial=1, where=after.crossed), 0, 1)[None]
    # The outermost two reach well across, so the bracket shrinks even if the guess is poor.
    low, high = guess / 2, (guess + 1) / 2
    near = jnp.clip(guess + NEAR_GUESS.astype(guess.dtype)[:, None], low, high)
    return jnp.concatenate([low, near, high, jnp.ones_like(guess)])


def _dips(gaps: Array, noise: Array, leaving: Array) -> Bool[Array, "intervals samples"]:
    """The intervals in which a gap could reach zero and return, at the slopes seen beside them."""
    widths = np.diff(NODES, prepend=0).astype(gaps.dtype)[:, None, None]
    slopes, level = jnp.diff(gaps, axis=0) / widths, jnp.zeros_like(gaps[:1])
    falling, rising = jnp.concatenate([level, -slopes[:-1]]), jnp.concatenate([slopes[1:], level])
    reach = STEEPENING * jnp.maximum(falling, rising) * widths
    dips = (falling >= 0) & (rising >= 0) & (gaps[:-1] + gaps[1:] < reach) & (reach > 4 * noise)
    return dips.at[0].set(dips[0] & ~leaving).any(axis=2)


def _turns(gaps: Array, noise: Array) -> PerSample:
    """The most turns of any gap that comes near to zero."""
    rises = jnp.diff(gaps, axis=0)
    signs = jnp.sign(rises) * (jnp.abs(rises) > 2 * noise + 1e-3 * jnp.abs(gaps).max(axis=0))
    turns = (signs[1:] * signs[:-1] < 0).sum(axis=0)
    return jnp.where(comes_near(gaps), turns, 0).max(axis=1).astype(gaps.dtype)


def comes_near(gaps: Float[Array, "nodes samples surfaces"]) -> Bool[Array, "samples surfaces"]:
    """Whether a gap is ever smaller than its own variation."""
    return 2 * gaps.min(axis=0) < gaps.max(axis=0)
