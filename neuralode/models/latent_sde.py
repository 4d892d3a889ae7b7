"""The latent SDE of Li et al. 2020: a variational autoencoder whose latent variable is a path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from neuralode.models.latent import Posterior
from neuralode.models.mlp import MLPField
from neuralode.models.series import Series, checked_series, elapsed, prediction_offsets
from neuralode.solving.arguments import as_times, is_traced
from neuralode.solving.curves import observed_rows
from neuralode.solving.entry import solve
from neuralode.solving.inputs import Input
from neuralode.solving.noise import Noise


class DiagonalDiffusion(eqx.Module):
    """A positive noise level for each entry of the state, from a network that sees only that entry.

    Such noise commutes, which Milstein's method needs for its order. It is bounded, because the
    posterior's drift multiplies it by another network, and a quadratic drift can blow up.
    """

    networks: eqx.nn.MLP

    def __init__(self, dim: int, width: int, *, key: PRNGKeyArray) -> None:
        def network(key: PRNGKeyArray) -> eqx.nn.MLP:
            return eqx.nn.MLP("scalar", "scalar", width, 1, jnp.tanh, jax.nn.softplus, key=key)

        self.networks = eqx.filter_vmap(network)(jax.random.split(key, dim))

    def __call__(self, t: ArrayLike, z: Array) -> Array:
        return eqx.filter_vmap(lambda network, entry: network(entry))(self.networks, z)


class Guidance(NamedTuple):
    """What a series says about its latent path. Time counts from the series' first row."""

    start: Posterior
    control: Callable[[Array, Array], Array]  # `u(t, z)`: the push, in units of the diffusion


class Guide(eqx.Module):
    """A GRU reads the series backwards. Between two rows, what it has read by the later one steers
    the path. Rows with no value have no effect, and after the last value nothing steers."""

    cell: eqx.nn.GRUCell
    start: eqx.nn.Linear
    context: eqx.nn.Linear
    steering: eqx.nn.MLP

    def __init__(
        self,
        channels: int,
        latent: int,
        hidden: int,
        depth: int,
        activation: Callable[[Array], Array],
        *,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 4)
        self.cell = eqx.nn.GRUCell(2 * channels + 2, hidden, key=keys[0])
        self.start = eqx.nn.Linear(hidden, 2 * latent, key=keys[1])
        self.context = eqx.nn.Linear(hidden, 2 * latent, key=keys[2])
        self.steering = eqx.nn.MLP(3 * latent + 1, latent, hidden, depth, activation, key=keys[3])

    def __call__(self, series: Series) -> Guidance:
        start, legs = self._read(series)

        def control(t: Array, z: Array) -> Array:
            leg = legs(t)
            began, gain, context = leg[0], leg[1], leg[2:]
            progress = (t - began) * gain**2
            return gain * self.steering(jnp.concatenate([z, context, progress[None]]))

        return Guidance(start, control)

    @eqx.filter_jit  # or each call outside jit would compile the scan anew
    def _read(self, series: Series) -> tuple[Posterior, Input]:
        """Also the legs that lead to each row with a value: their start, gain and context."""
        seen = series.mask.any(axis=1)
        rows = observed_rows(seen)
        ts, ys, mask = (x[rows] for x in series)
        edges = jnp.append(0, ts)
        waits = jnp.diff(edges)

        def read(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            features, is_new = row
            return (jnp.where(is_new, self.cell(features, state), state),) * 2

        features = jnp.column_stack([ys, mask, ts, waits])
        blank = jnp.zeros(self.cell.hidden_size, jnp.result_type(features, self.start.weight))
        is_new = jnp.arange(len(ts)) < seen.sum()
        first, states = jax.lax.scan(read, blank, (features, is_new), reverse=True)
        # Noise spreads as the root of the wait. With this gain, a network's output of 1 moves the
        # path by that spread, however close together the rows are.
        gains = (waits > 0) / jnp.sqrt(jnp.where(waits > 0, waits, 1))
        legs = jnp.column_stack([edges[:-1], gains, jax.vmap(self.context)(states)])
        start = Posterior(*jnp.split(self.start(first), 2))
        return start, Input(edges, jnp.pad(legs, ((0, 1), (0, 0))), "held")


class LatentSDE(eqx.Module):
    """`z(ts[0]) ~ start`, `dz = drift dt + diffusion dW`, and `y(t) ~ N(decoder(z(t)), noise^2)`.

    That is the prior, an Ito equation. Given a series, the posterior adds `diffusion * u` to the
    drift, and by Girsanov's theorem its divergence from the prior is the integral of `|u|^2 / 2`.

    Each call takes one series: `ts` of shape `(rows,)` and `ys` of shape `(rows, channels)`. A
    value is missing if it is NaN or `mask` is false. Other keywords go to `solve`, which needs a
    step `dt`. `width` and `depth` size the prior's networks, and `hidden` those of the posterior.

        model = LatentSDE(2, key=key)
        loss = -model.elbo(ts, ys, key=key, dt=0.01)
        new_series = model.sample(ts, key=key, dt=0.01)
    """

    start: Posterior
    drift: Callable[..., Array]
    diffusion: Callable[..., Array]
    decoder: Callable[[Array], Array]
    log_noise: Float[Array, " channels"]
    guide: Callable[[Series], Guidance]

    def __init__(
        self,
        channels: int,
        latent: int = 4,
        width: int = 32,
        depth: int = 1,
        *,
        hidden: int = 32,
        activation: Callable[[Array], Array] = jnp.tanh,
        noise: float = 0.1,
        time_dependent: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        if not noise > 0:
            raise ValueError(f"noise is a standard deviation, so it must be positive, not {noise}")
        keys = jax.random.split(key, 4)
        self.start = Posterior(jnp.zeros(latent), jnp.zeros(latent))
        self.drift = MLPField(
            latent, width, depth, activation=activation, time_dependent=time_dependent, key=keys[0]
        )
        self.diffusion = DiagonalDiffusion(latent, width, key=keys[1])
        self.decoder = eqx.nn.Linear(latent, channels, key=keys[2])
        self.log_noise = jnp.log(noise * jnp.ones(channels))
        self.guide = Guide(channels, latent, hidden, depth, activation, key=keys[3])

    def elbo(
        self,
        ts: ArrayLike,
        ys: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        key: PRNGKeyArray,
        kl_weight: ArrayLike = 1.0,
        **options: Any,
    ) -> Array:
        """A one-path estimate of the lower bound on the log likelihood of the observed values."""
        series = checked_series(ts, ys, mask, len(self.log_noise))
        means, divergence = self._posterior(series, series.ts, key, **options)
        return series.log_likelihood(means, self.log_noise) - kl_weight * divergence

    def predict(
        self,
        ts: ArrayLike,
        ys: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        at: ArrayLike,
        key: PRNGKeyArray,
        **options: Any,
    ) -> Array:
        """One path of the posterior, without the observations' noise, at the times `at`.

        They may come in any order. Past the last value, the path is a forecast by the prior.
        """
        series = checked_series(ts, ys, mask, len(self.log_noise))
        offsets, times = prediction_offsets(at, ts), as_times(at, "at")
        if not is_traced((times, ts)) and np.any(times < as_times(ts, "ts")[0]):
            raise ValueError("a latent SDE starts at ts[0], so it cannot predict earlier times")
        order = jnp.argsort(offsets)
        # Traced times cannot be checked here, so the solver is given bad times in turn, to report.
        saves = jnp.append(0, jnp.where(offsets >= 0, offsets, jnp.nan)[order])
        return self._posterior(series, saves, key, **options)[0][1 + jnp.argsort(order)]

    def sample(self, ts: ArrayLike, *, key: PRNGKeyArray, **options: Any) -> Array:
        """A new series from the prior, without the observations' noise."""
        start_key, path_key = jax.random.split(key)
        return self.decode(self.start.sample(start_key), ts, key=path_key, **options)

    def decode(self, z0: Array, ts: ArrayLike, *, key: PRNGKeyArray, **options: Any) -> Array:
        """One series from the prior that starts from the latent state `z0` at `ts[0]`."""
        noise = Noise(self.diffusion, key)
        return jax.vmap(self.decoder)(
            solve(self.drift, z0, elapsed(ts, ts), noise=noise, **options).ys
        )

    def _posterior(
        self, series: Series, saves: Array, key: PRNGKeyArray, **options: Any
    ) -> tuple[Array, Array]:
        """One decoded path, and its estimate of the posterior's divergence from the prior."""
        (start, control), (start_key, path_key) = self.guide(series), jax.random.split(key)
        solution = solve(
            lambda t, z: self.drift(t, z) + self.diffusion(t, z) * control(t, z),
            start.sample(start_key),
            saves,
            noise=Noise(self.diffusion, path_key),
            cost=lambda t, z: jnp.sum(control(t, z) ** 2) / 2,
            **options,
        )
        # In units of the prior's start, which is then standard normal.
        relative = Posterior(
            (start.mean - self.start.mean) * jnp.exp(-self.start.log_std),
            start.log_std - self.start.log_std,
        )
        assert solution.cost is not None
        return jax.vmap(self.decoder)(solution.ys), relative.divergence() + solution.cost
