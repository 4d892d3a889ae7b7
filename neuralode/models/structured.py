"""Dynamics with a structure built in: extra states, second order, or a conserved energy."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from neuralode.core.solution import Solution
from neuralode.solving.entry import solve


class AugmentedODE(eqx.Module):
    """Solves `field` from `x` with `extra` zeros appended to its first axis (Dupont et al. 2019).

    Paths of an ODE cannot cross. The extra states let them pass around each other.

    Example:
        >>> swap = AugmentedODE(lambda t, y: jnp.pi * jnp.array([-y[1], y[0]]), extra=1)
        >>> round(float(swap(jnp.ones(1)).ys[-1, 0]), 3)
        -1.0
    """

    field: Callable[..., Array]
    extra: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not isinstance(self.extra, numbers.Integral) or self.extra < 0:
            raise ValueError(f"extra must be a whole number of states, not {self.extra!r}")

    def __call__(self, x: ArrayLike, ts: Any = (0.0, 1.0), **options: Any) -> Solution:
        """The solution in all the states, of which those of `x` come first."""
        x = jnp.atleast_1d(jnp.asarray(x))
        zeros = jnp.zeros((self.extra, *x.shape[1:]), x.dtype)
        return solve(self.field, jnp.concatenate([x, zeros]), ts, **options)


class SecondOrderField(eqx.Module):
    """`q'' = acceleration(t, q, v)`, as a field over positions followed by velocities.

    `MLPField(n, extra_inputs=n)` is such an acceleration for `n` positions.
    """

    acceleration: Callable[..., Array]

    def __call__(self, t: ArrayLike, y: Array, args: Any = None) -> Array:
        q, v = _halves(y, "velocities")
        rate = self.acceleration(t, q, v) if args is None else self.acceleration(t, q, v, args)
        if jnp.shape(rate) != q.shape:
            raise ValueError(
                f"the acceleration must have the positions' shape {q.shape}, not {jnp.shape(rate)}"
            )
        return jnp.concatenate([v, rate])


class HamiltonianField(eqx.Module):
    """`q' = dH/dp` and `p' = -dH/dq`, over positions followed by momenta (Greydanus et al. 2019).

    `H = hamiltonian(y)` is one number, which the exact solution conserves. A network for it needs
    a smooth activation, because the field is its slope.
    """

    hamiltonian: Callable[..., Array]

    def energy(self, y: Array, args: Any = None) -> Array:
        value = self.hamiltonian(y) if args is None else self.hamiltonian(y, args)
        if jnp.size(value) != 1:
            raise ValueError(
                f"the Hamiltonian must return one number, not shape {jnp.shape(value)}"
            )
        return jnp.reshape(value, ())

    def __call__(self, t: ArrayLike, y: Array, args: Any = None) -> Array:
        def energy(q: Array, p: Array) -> Array:
            return self.energy(jnp.concatenate([q, p]), args)

        by_q, by_p = jax.grad(energy, (0, 1))(*_halves(y, "momenta"))
        return jnp.concatenate([by_p, -by_q])


def _halves(y: Array, second: str) -> list[Array]:
    if not eqx.is_array(y) or y.ndim == 0 or len(y) % 2:
        given = f"shape {y.shape}" if eqx.is_array(y) else f"a {type(y).__name__}"
        raise ValueError(
            f"the state must be one array of positions followed by as many {second}, not {given}"
        )
    return jnp.split(y, 2)
