"""The latent ODE of Chen et al. 2018: a variational autoencoder of irregular series."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from neuralode.core.choices import unknown_choice
from neuralode.models.encoders import ODERNNEncoder, RNNEncoder
from neuralode.models.mlp import MLPField
from neuralode.models.series import checked_series, prediction_offsets
from neuralode.solving.entry import solve

ENCODERS: dict[str, Any] = {"rnn": RNNEncoder, "ode_rnn": ODERNNEncoder}


class Posterior(NamedTuple):
    """Independent Gaussians over the latent state at the series' first time."""

    mean: Array
    log_std: Array

    def sample(self, key: PRNGKeyArray) -> Array:
        # Drawn in float32, so that a key gives the same sample in either precision.
        noise = jax.random.normal(key, self.mean.shape, jnp.float32)
        return self.mean + jnp.exp(self.log_std) * noise

    def divergence(self) -> Array:
        """The Kullback-Leibler divergence from the standard normal prior."""
        return jnp.sum((self.mean**2 + jnp.exp(2 * self.log_std) - 1) / 2 - self.log_std)


class LatentODE(eqx.Module):
    """`z(ts[0]) ~ N(0, I)`, `z' = field(z)`, and `y(t) ~ N(decoder(z(t)), noise^2)`.

    Each call takes one series: `ts` of shape `(rows,)` and `ys` of shape `(rows, channels)`. A
    value is missing if it is NaN or `mask` is false. Other keywords go to `solve`. The field and
    the decoder have `depth` layers of `width` units, and the encoder has `hidden` units. `noise`
    is where each channel's learned standard deviation starts.

        model = LatentODE(2, key=key)
        loss = -model.elbo(ts, ys, key=key, gradient="adjoint")
        forecast = model.predict(ts, ys, at=later_ts)
    """

    encoder: Callable[..., Array]
    field: Callable[..., Array]
    decoder: Callable[[Array], Array]
    log_noise: Array
    latent: int = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        latent: int = 4,
        width: int = 20,
        depth: int = 1,
        *,
        hidden: int = 25,
        encoder: Literal["rnn", "ode_rnn"] = "rnn",
        activation: Callable[[Array], Array] = jnp.tanh,
        noise: float = 0.1,
        key: PRNGKeyArray,
    ) -> None:
        if encoder not in ENCODERS:
            raise ValueError(unknown_choice("encoder", encoder, ENCODERS))
        if not noise > 0:
            raise ValueError(f"noise is a standard deviation, so it must be positive, not {noise}")
        encoder_key, field_key, decoder_key = jax.random.split(key, 3)
        self.encoder = ENCODERS[encoder](channels, 2 * latent, hidden, key=encoder_key)
        self.field = MLPField(latent, width, depth, activation=activation, key=field_key)
        self.decoder = eqx.nn.MLP(latent, channels, width, depth, activation, key=decoder_key)
        self.log_noise = jnp.log(noise * jnp.ones(channels))
        self.latent = latent

    def encode(
        self, ts: ArrayLike, ys: ArrayLike, mask: ArrayLike | None = None, **options: Any
    ) -> Posterior:
        return Posterior(*jnp.split(self.encoder(ts, ys, mask, **options), 2))

    def decode(self, z0: Array, ts: ArrayLike, **options: Any) -> Array:
        """The mean of the observations at `ts`, from the latent state `z0` at `ts[0]`."""
        return jax.vmap(self.decoder)(solve(self.field, z0, ts, **options).ys)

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
        """A one-sample estimate of the lower bound on the log likelihood of the observed values."""
        series = checked_series(ts, ys, mask, len(self.log_noise))
        posterior = self.encode(*series, **options)
        means = self.decode(posterior.sample(key), series.ts, **options)
        return series.log_likelihood(means, self.log_noise) - kl_weight * posterior.divergence()

    def predict(
        self,
        ts: ArrayLike,
        ys: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        at: ArrayLike,
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> Array:
        """The series without its noise at the times `at`: in any order, and before or after `ts`.

        It starts from the posterior's mean or, given a `key`, from a sample.
        """
        posterior = self.encode(ts, ys, mask, **options)
        z0 = posterior.mean if key is None else posterior.sample(key)
        offsets = prediction_offsets(at, ts)
        order = jnp.argsort(jnp.abs(offsets))
        outwards = jnp.append(0, offsets[order])
        sides = jnp.stack([jax.lax.cummax(outwards), jax.lax.cummin(outwards)])
        later, earlier = jax.vmap(lambda side: self.decode(z0, side, **options)[1:])(sides)
        return jnp.where(outwards[1:, None] < 0, earlier, later)[jnp.argsort(order)]

    def sample(self, ts: ArrayLike, *, key: PRNGKeyArray, **options: Any) -> Array:
        """A new series from the prior, without its noise."""
        prior = Posterior(*jnp.zeros((2, self.latent), self.log_noise.dtype))
        return self.decode(prior.sample(key), ts, **options)
