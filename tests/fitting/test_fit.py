"""`fit` against closed forms and SciPy."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import neuralode
from neuralode.fitting.preparing import aligned
from neuralode.storage.archive import StorageError
from neuralode.training import TrainingError

pytestmark = pytest.mark.filterwarnings("ignore:.*had not converged")


def infusion(t, y, p):
    depot, level = y
    return [-p["uptake"] * depot, p["uptake"] * depot + p["rate"] - p["loss"] * level]


def infusion_level(t, dose, rate, uptake, loss):
    """The closed form, with the infusion switched on at t = 2."""
    absorbed = dose * uptake / (uptake - loss) * (np.exp(-loss * t) - np.exp(-uptake * t))
    return absorbed + rate / loss * (1 - np.exp(-loss * np.maximum(t - 2, 0)))


@pytest.fixture(scope="module")
def trial():
    """Ragged, shuffled series on calendar dates, with blank cells, a covariate and an input."""
    random, frames = np.random.default_rng(0), []
    for subject in range(6):
        t = np.sort(np.append(np.round(random.uniform(0.2, 8, 7 + subject), 2), [0.1, 2]))
        dose, rate = 1.0 + subject, 0.5 + subject % 2
        level = infusion_level(t, dose, rate, 1.5, 0.3) + 0.05 * random.normal(size=len(t))
        level[3] = np.nan
        columns = {"t": t, "dose": dose, "pump": rate, "rate": rate * (t >= 2), "level": level}
        frames.append(pd.DataFrame({"subject": f"s{subject}", **columns}))
    frame = pd.concat(frames).sample(frac=1, random_state=0)
    frame["date"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(frame["t"], "D")
    data = neuralode.from_frame(
        frame, "date", "level", "subject", "dose", "rate", origin="2024-03-01"
    )
    result = neuralode.fit(
        data,
        infusion,
        params={"uptake": 1.0, "loss": 0.1},
        positive=True,
        states=["depot", "level"],
        initial={"depot": "dose", "level": 0},
        start="2024-03-01",
        holdout=0.3,
        progress=False,
    )
    held = np.array(data.ids)[result.study.fitted_lengths == 0]
    frame = frame.dropna()
    return result, frame[~frame["subject"].isin(held)], frame[frame["subject"].isin(held)]


def misfit(rates, frame):
    return infusion_level(frame["t"], frame["dose"], frame["pump"], *rates) - frame["level"]


def test_least_squares_finds_scipys_optimum(trial):
    result, fitted, _ = trial
    best = least_squares(misfit, [1.0, 0.1], args=(fitted,), xtol=1e-14, ftol=1e-14)
    assert result.settings.optimiser == "least_squares"
    assert list(result.parameters.values()) == pytest.approx(best.x, rel=1e-5)
    assert result.train_score.sum_of_squares == pytest.approx(2 * best.cost, rel=1e-6)


def test_held_out_series_are_scored_beside_the_mean_of_the_others(trial):
    result, fitted, held = trial
    score = result.score()
    assert held["subject"].nunique() == 2
    assert score.measurements == len(held)
    errors = misfit(list(result.parameters.values()), held)
    assert score.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    naive = held["level"] - fitted["level"].mean()
    assert score.mean_rmse == pytest.approx(np.sqrt(np.mean(naive**2)))


def test_predicts_at_unsorted_times_at_dates_and_from_other_starts(trial):
    result, ts = trial[0], np.array([12.0, 0.5, 3.0])
    rates = list(result.parameters.values())
    expected = infusion_level(ts, 2.0, 1.5, *rates)
    assert result.predict(ts, series="s1")[:, 0] == pytest.approx(expected, rel=1e-6)
    dates = ["2024-03-13", "2024-03-01T12:00", "2024-03-04"]
    assert result.predict(dates, series="s1")[:, 0] == pytest.approx(expected, rel=1e-6)
    states = result.predict(ts, series="s1", initial={"depot": 7}, hidden=True)
    assert states[:, 0] == pytest.approx(7 * np.exp(-rates[0] * ts), abs=1e-6)
    with pytest.raises(ValueError, match="series 's1' starts at 0"):
        result.predict([-1.0], series="s1")


def test_a_saved_model_loads_in_one_call_and_notices_another_field(trial, tmp_path):
    result, path = trial[0], tmp_path / "model.npz"
    result.save(path)
    loaded = neuralode.load(path)
    assert loaded.parameters == result.parameters
    assert (loaded.data.ids, loaded.data.origin) == (result.data.ids, result.data.origin)
    ts = [12.0, 0.5, 3.0]
    np.testing.assert_array_equal(loaded.predict(ts, series="s1"), result.predict(ts, series="s1"))
    with pytest.raises(StorageError, match="not the one that this model was fitted with"):
        neuralode.load(path, like=lambda t, y, p: -y)


def test_multiple_shooting_recovers_an_oscillator_from_a_far_guess():
    class Spring(eqx.Module):
        stiffness: float

        def __call__(self, t, y):
            return jnp.array([y[1], -self.stiffness * y[0]])

    ts = np.linspace(0, 12, 61)
    ys = np.stack([np.cos(3 * ts), -3 * np.sin(3 * ts)], axis=1)
    ys[0] = np.nan  # so the start has to be learned
    data = neuralode.from_arrays(ts, ys)
    result = neuralode.fit(data, Spring(1.0), optimiser="lbfgs", holdout=0.2, progress=False)
    assert float(result.parameters.stiffness) == pytest.approx(9, rel=1e-5)
    assert result.initial_states[0] == pytest.approx([1, 0], abs=1e-4)
    last_known = np.sqrt(np.mean((ys[49:] - ys[48]) ** 2))
    assert result.test_score.last_value_rmse == pytest.approx(last_known)
    assert result.test_score.rmse < 1e-3


@pytest.mark.slow
def test_a_network_on_default_settings_follows_badly_scaled_cycles(tmp_path):
    def predation(t, y):
        return [y[0] * (0.5 - 0.025 * y[1]), y[1] * (0.027 * y[0] - 0.9)]

    ts = np.arange(21.0)
    ys = solve_ivp(predation, (0, 20), [35, 4], t_eval=ts, rtol=1e-9).y.T * [1e6, 1e-4]
    data = neuralode.from_arrays(1.7e9 + 3e7 * ts, ys, names=["$\\prey", "_predators$$"])
    result = neuralode.fit(data, progress=False)
    errors = np.sqrt(np.mean((result.predict() - ys) ** 2, axis=0))
    assert np.all(errors < 0.1 * ys.std(axis=0))
    result.plot(tmp_path / "fit.png")  # the names are not valid mathematics
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert not jax.enable_x64.value


def test_a_network_learns_what_the_mechanism_leaves_out():
    ts, starts = np.linspace(0, 3, 12), np.linspace(-1, 4, 20)[:, None]
    data = neuralode.from_arrays(np.tile(ts, (20, 1)), 2 + (starts - 2) * np.exp(-ts))
    options = {"width": 8, "depth": 1, "segment": 0, "grow_horizon": False, "batch_size": 8}
    result = neuralode.fit(
        data, lambda t, y: -y, neural=True, learning_rate=0.1, progress=False, **options
    )
    assert float(result.field(0.0, jnp.array([1.0]))[0]) == pytest.approx(2 - 1, abs=0.05)


def test_noise_outside_the_fields_domain_does_not_stop_the_fit():
    ts = np.linspace(0, 6, 25)
    noise = 0.1 * (-1.0) ** np.arange(25)
    data = neuralode.from_arrays(ts, np.exp(-ts) + noise, names="y")
    assert data.row_ys[15] < 0  # where a segment starts

    def decay(t, y, p):
        return -p["k"] * jnp.exp(jnp.log(y))

    options = {"params": {"k": 0.5}, "initial": {"y": 1}, "segment": 3, "progress": False}
    best = least_squares(lambda k: np.exp(-k * ts) - data.row_ys[:, 0], [0.5], ftol=1e-14)
    assert neuralode.fit(data, decay, **options).parameters["k"] == pytest.approx(best.x[0], 1e-4)


def test_other_data_is_matched_by_column_name():
    def table(*names):
        return neuralode.from_arrays([0, 1], [[1.0, 2.0], [3.0, 4.0]], names=names)

    assert aligned(table("B", "a"), table("a", "b")).row_ys[0].tolist() == [2, 1]
    assert aligned(table("c", "d"), table("a", "b")).row_ys[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="was made for the columns"):
        aligned(table("b", "c"), table("a", "b"))


def test_a_failed_solve_gives_its_reason_and_the_best_fit_before_it():
    ts = np.linspace(0, 1, 5)
    data = neuralode.from_arrays(ts, 1 / (1 - 0.9 * ts))
    options = {"optimiser": "adam", "learning_rate": 20.0, "segment": 0, "progress": False}
    with pytest.raises(TrainingError, match="at step 1: The forward pass failed") as caught:
        neuralode.fit(
            data, lambda t, y, p: p["k"] * y**2, params={"k": 0.5}, learn_initial=False, **options
        )
    assert caught.value.best.parameters == {"k": 0.5}


DECAY = neuralode.from_arrays(np.arange(5.0), np.exp(-np.arange(5.0)), names="level")


@pytest.mark.parametrize(
    ("field", "settings", "message"),
    [
        (None, {"learning_rte": 1}, "did you mean 'learning_rate'"),
        (None, {"steps": True}, "steps should be a number"),
        (None, {"initial": {"levl": 1}}, "did you mean 'level'"),
        (None, {"holdout": 0.2, "holdout_by": "series"}, "holdout_by='time'"),
        (None, {"start": 1}, "has a row before that"),
        (None, {"params": {"k": 1}}, "need a field of your own"),
        (None, {"width": 8000, "depth": 60}, "lower width or depth"),
        (lambda t, y, p: -p["kk"] * y, {"params": {"k": 1}}, "did you mean 'k'"),
        (lambda t, y: jnp.ones(2), {}, r"returns shape \(2,\).* has shape \(1,\)"),
        (infusion, {"params": {"loss": 0}, "positive": True}, "must be above 0"),
        ("subprocess:Popen", {"arguments": {"args": "true"}}, "must be an equinox.Module"),
    ],
)
def test_bad_settings_are_named(field, settings, message):
    with pytest.raises(ValueError, match=message):
        neuralode.fit(DECAY, field, **settings)


def test_a_column_without_measurements_is_refused():
    blank = dataclasses.replace(DECAY, row_ys=DECAY.row_ys * np.nan)
    with pytest.raises(ValueError, match="no measurement of 'level'"):
        neuralode.fit(blank)
