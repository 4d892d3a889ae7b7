"""The modes of the field's switches: at the start, after a known jump, and across a surface."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neuralode.core.batch import select
from neuralode.core.problem import Counts, Params, PerSample, Problem, States
from neuralode.stepping.jumps import pick

Modes = Float[Array, "samples switches"]

GLANCE = 1e-3  # of the step: how far to follow a slope, to see whether it leaves a surface
ELSEWHERE = 0.01  # a relative move of everything, to see whether two gaps stay in proportion
PROPORTIONAL = 1e-3  # how closely they must


def free_modes(problem: Problem, t: PerSample, y: States, held: Array | float = jnp.nan) -> Modes:
    """The mode that each switch takes at `(t, y)`, but for those that are not NaN in `held`."""
    held = jnp.broadcast_to(held, (len(y), problem.system.switch_count)).astype(y.dtype)
    if problem.system.switches is None:
        return held
    problem, t, y = jax.lax.stop_gradient((problem.replace(modes=held), t, y))
    return jnp.where(jnp.isnan(held), problem.switched_slope(t, y)[1], held)


def after_jump(problem: Problem, t: PerSample, y: States, modes: Modes) -> Modes:
    """A switch on time alone keeps its mode: its own crossing must carry the derivative in its
    time, even when a known jump happens to fall there too."""
    assert problem.system.switches is not None
    return free_modes(problem, t, y, jnp.where(problem.system.switches.timed, modes, jnp.nan))


def cross_switches(
    problem: Problem, t: PerSample, h: PerSample, y: States, cut: Array, fired: Array
) -> tuple[Modes, Counts, Bool[Array, " samples"]]:
    """The modes past a crossing, the discontinuous switch whose surface it is (or -1), and whether
    the new field points straight back through that surface."""
    switches, modes, none = problem.system.switches, problem.modes, jnp.full(len(t), -1, jnp.int32)
    assert modes is not None
    if switches is None:
        return modes, none, none > 0
    if not switches.discontinuous.any():
        return select(cut, free_modes(problem, t, y), modes), none, none > 0

    arriving, levels, gaps = problem.switched_slope(t, y)
    changed = (levels != modes) & switches.discontinuous & cut[:, None]
    switch = jnp.where(changed.any(axis=1), jnp.argmax(changed, axis=1), -1).astype(jnp.int32)
    # Each surface has its own derivative, so one that is met at the same time waits a step.
    waiting = changed & ~fired[:, None]
    if len(switches.jumps) > 1:
        waiting &= ~jax.lax.cond(
            (changed.sum(axis=1) > 1).any(),
            lambda: _same_surface(problem, t, y, switch),
            lambda: jnp.ones_like(changed),
        )
    else:
        waiting &= False
    held = problem.replace(modes=jnp.where(waiting, modes, jnp.nan))
    leaving, levels, _ = held.switched_slope(t, y)

    # By differences, since a field that is only solved need have no derivative.
    ahead = GLANCE * h
    before, after = jax.vmap(
        lambda slope: pick(
            problem.switched_slope(t + ahead, y + ahead[:, None] * slope)[2] - gaps, switch
        )
    )(jnp.stack([arriving, leaving]))
    sliding = (switch >= 0) & jnp.asarray(switches.jumps)[switch] & (before < 0) & (after > 0)
    sliding &= ~fired & ~waiting.any(axis=1)
    return jnp.where(cut[:, None] & ~waiting, levels, modes), switch, sliding


def _same_surface(problem: Problem, t: PerSample, y: States, switch: Counts) -> Array:
    """Which gaps are multiples of that of `switch`, as those of `y < c` and `c - y <= 0` are."""

    def gaps(direction: Array) -> Array:
        def moved(x: Array, order: int) -> Array:
            if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
                return x
            phases = direction * (jnp.arange(jnp.size(x)).reshape(jnp.shape(x)) + 1 + 0.37 * order)
            return (x * (1 + ELSEWHERE * jnp.cos(phases))).astype(jnp.result_type(x))

        params: Params = tuple(moved(x, i + 2) for i, x in enumerate(problem.params))
        return problem.replace(params=params).switched_slope(moved(t, 0), moved(y, 1))[2]

    ratios = jnp.divide(*jax.vmap(gaps)(jnp.array([1.0, 2.3], y.dtype)))
    own, is_own = pick(ratios, switch)[:, None], jnp.arange(ratios.shape[1]) == switch[:, None]
    return is_own | (jnp.abs(ratios - own) <= PROPORTIONAL * jnp.abs(own))
