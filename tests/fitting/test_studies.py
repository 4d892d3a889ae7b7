"""Doses, observations, bounds, error models and uncertainty, against closed forms and SciPy."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.integrate import solve_ivp

import neuralode
from experiments.fields import concentration, elimination
from neuralode.fitting.preparing import with_inputs_filled

DOSE_TIMES = (0.0, 3.0, 6.0)


def fit(*args, **settings):
    return neuralode.fit(*args, progress=False, **settings)


def level(t, amount, weight, k, volume):
    """After equal doses at `DOSE_TIMES`. A sample at a dose's time comes before it."""
    since = np.subtract.outer(np.asarray(t), DOSE_TIMES)
    return amount * np.sum((since > 0) * np.exp(-k * since), axis=-1) / (volume * weight)


def dosing_study(measure, volumes=(2.0,) * 4):
    random, rows = np.random.default_rng(0), []
    for subject, volume in enumerate(volumes):
        common = {"id": subject, "Wt": 1.0 + subject, "amount": 10.0 * (1 + subject % 2)}
        rows += [common | {"t": t, "dose": common["amount"]} for t in DOSE_TIMES]
        for t in [3.0, *random.uniform(0.2, 18, 9)]:
            exact = level(t, common["amount"], common["Wt"], 0.3, volume)
            rows.append(common | {"t": t, "conc": measure(exact, random)})
    frame = pd.DataFrame(rows)
    data = neuralode.from_frame(frame, "t", "conc", "id", "Wt", doses="dose")
    return data, frame.dropna(subset="conc")


MODEL = {"observation": concentration, "states": "a", "params": {"k": 0.1, "V": 1.0}}


@pytest.fixture(scope="module")
def pooled():
    data, frame = dosing_study(lambda exact, random: exact + 0.1 * random.normal())
    best, covariance = optimize.curve_fit(
        lambda t, *p: level(t, frame["amount"], frame["Wt"], *p),
        frame["t"],
        frame["conc"],
        [0.3, 2],
    )
    return fit(data, elimination, positive=True, **MODEL), best, covariance


def test_repeated_doses_give_scipys_estimates_and_standard_errors(pooled):
    result, best, covariance = pooled
    assert list(result.parameters.values()) == pytest.approx(best, rel=1e-5)
    errors = np.sqrt(np.diag(covariance))
    assert list(result.standard_errors.values()) == pytest.approx(errors, rel=1e-4)
    reach = stats.t.ppf(0.95, 38) * errors[0] / best[0]
    assert result.intervals(0.9)["k"] == pytest.approx(best[0] * np.exp([-reach, reach]), 1e-4)
    assert f"k = {best[0]:.4g}"[:-1] in repr(result)
    assert not result.remarks


def test_a_new_series_needs_only_covariates_and_doses(pooled):
    result, best, covariance = pooled
    ts, new = np.array([1.0, 7.0]), {"covariates": {"Wt": 3}, "doses": dict.fromkeys(DOSE_TIMES, 5)}
    expected = level(ts, 5, 3, *best)
    assert result.predict(ts, **new)[:, 0] == pytest.approx(expected, rel=1e-5)
    assert result.predict(ts, series=2, doses=new["doses"])[:, 0] == pytest.approx(expected, 1e-5)
    design = neuralode.from_frame(
        pd.DataFrame({"t": DOSE_TIMES, "dose": 5, "Wt": 3}), covariates="Wt", doses="dose"
    )
    assert result.predict(ts, data=design)[:, 0] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="needs 'Wt'"):
        result.predict(ts, doses={0: 5})

    slopes = optimize.approx_fprime(best, lambda p: level(ts, 5, 3, *p))
    variance = np.diag(slopes @ covariance @ slopes.T)
    for noise in (False, True):
        reach = stats.t.ppf(0.975, 38) * np.sqrt(variance + noise * result.noise["conc"] ** 2)
        assert (result.band(ts, noise=noise, **new)[1][:, 0] - expected) == pytest.approx(
            reach, 5e-3
        )


def test_a_study_saves_loads_and_plots(pooled, tmp_path):
    result = pooled[0]
    result.save(tmp_path / "m.npz")
    loaded = neuralode.load(tmp_path / "m.npz")
    assert loaded.parameters == result.parameters
    np.testing.assert_array_equal(loaded.data.doses, result.data.doses)
    assert len(result.plot().axes[0].collections) == 1  # the band
    drawn = result.plot(kind="predicted").axes[0].lines[0].get_xydata()
    assert np.sum(np.diff(drawn) ** 2) == pytest.approx(result.train_score.sum_of_squares)
    assert len(result.plot(kind="residuals").axes) == 2


@pytest.mark.parametrize(
    "errors",
    ["log", *(pytest.param(x, marks=pytest.mark.slow) for x in ("additive", "proportional"))],
)
def test_error_models_with_censoring_reach_the_likelihoods_maximum(errors):
    def measure(exact, random):
        value = exact * np.exp(0.15 * random.normal())
        return value if value > 0.4 else "<0.4"

    data, frame = dosing_study(measure)
    below = (frame["conc"] == "<0.4").to_numpy()
    values = frame["conc"].mask(below, 0.4).to_numpy(float)
    assert below.sum() > 5

    def minus_log_likelihood(logs):
        k, volume, noise = np.exp(logs)
        model = level(frame["t"], frame["amount"], frame["Wt"], k, volume)
        scale = np.log if errors == "log" else np.asarray
        law = stats.norm(scale(model), noise * (model if errors == "proportional" else 1))
        return -np.where(below, law.logcdf(scale(values)), law.logpdf(scale(values))).sum()

    best = optimize.minimize(minus_log_likelihood, np.log([0.3, 2, 0.2]), tol=1e-10)
    result = fit(data, elimination, positive=True, errors=errors, **MODEL)
    assert list(result.parameters.values()) == pytest.approx(np.exp(best.x[:2]), rel=1e-4)
    assert result.noise["conc"] == pytest.approx(np.exp(best.x[2]) * np.sqrt(40 / 38), rel=1e-3)


def test_each_series_has_its_own_parameter_and_one_lies_on_its_bound():
    data, _ = dosing_study(lambda exact, random: exact, volumes=(1.0, 2.0, 3.0))
    result = fit(data, elimination, per_series="V", bounds={"V": (0.1, 3)}, **MODEL)
    assert result.parameters["V"] == pytest.approx([1, 2, 3], rel=1e-4)
    assert result.parameters["k"] == pytest.approx(0.3, rel=1e-4)
    assert "on a bound: V" in repr(result)
    typical = result.predict([1.0], covariates={"Wt": 1}, doses={0: 1}).item()
    assert typical == pytest.approx(np.exp(-0.3) / 6 ** (1 / 3), rel=1e-4)


@pytest.mark.slow
def test_starts_find_a_frequency_and_a_product_is_named_as_undetermined():
    def spring(t, y, p):
        return [y[1], -p["a"] * p["b"] * y[0]]

    ts = np.linspace(0, 8, 40)
    data = neuralode.from_arrays(ts, 2 * np.cos(3 * ts), names="x")
    settings = {"params": {"a": 1, "b": 1, "x0": 1}, "bounds": {"a": (0.5, 5), "b": (0.5, 5)}}
    settings |= {"states": ["x", "v"], "initial": {"x": "x0", "v": 0}, "segment": 0}
    result = fit(data, spring, starts=30, **settings)
    found = result.parameters
    assert [found["a"] * found["b"], found["x0"]] == pytest.approx([9, 2], rel=1e-5)
    assert result.undetermined == ["a", "b"]
    assert result.standard_errors["a"] == np.inf


@pytest.mark.parametrize("learn_initial", [None, pytest.param(False, marks=pytest.mark.slow)])
def test_a_first_sample_after_the_start_is_not_taken_for_the_start(learn_initial):
    ts = np.array([0.25, 0.5, 1, 2])
    data = neuralode.from_arrays(np.tile(ts, (4, 1)), np.outer([1, 2, 4, 9], np.exp(-1.5 * ts)))
    settings = {"start": 0, "holdout": 0.25, "learn_initial": learn_initial}
    result = fit(data, elimination, params={"k": 1}, **settings)
    assert result.initial_states[:, 0] == pytest.approx([1, 2, 4, 9], rel=1e-5)
    assert result.test_score.rmse < 1e-5
    assert result.score(data[:]).rmse < 1e-5


def test_an_infusion_written_only_where_it_changes():
    t = np.array([0, 0.5, 1, 2, 3, 5, 9])
    conc = 50 * (1 - np.exp(-0.2 * np.minimum(t, 2))) * np.exp(-0.2 * np.maximum(t - 2, 0))
    frame = pd.DataFrame({"t": t, "conc": conc, "rate": pd.Series({0: 100, 3: 0})}, range(7))

    def infusion(t, y, p):
        return p["rate"] / p["V"] - p["k"] * y

    data = neuralode.from_frame(frame, inputs="rate")
    result = fit(data, infusion, params={"V": 5, "k": 0.1}, initial={"conc": 0})
    assert result.parameters == pytest.approx({"V": 10, "k": 0.2}, rel=1e-6)
    again = result.predict(t, inputs={"rate": {0: 100, 2: 0}})
    assert again[:, 0] == pytest.approx(conc, abs=1e-5)


def test_gaps_in_an_input_follow_the_interpolation():
    ts, us = np.arange(6.0), np.array([0, np.nan, 4, np.nan, 1, 3])
    data = neuralode.from_arrays(ts, ts, inputs=us)
    for kind in ("held", "linear", "cubic"):
        through = neuralode.Input(ts[~np.isnan(us)], us[~np.isnan(us)], kind)
        filled = with_inputs_filled(data, kind).row_inputs[:, 0]
        assert filled == pytest.approx([float(through(t)) for t in ts], rel=1e-6)
    with pytest.raises(ValueError, match="no value at the start"):
        with_inputs_filled(neuralode.from_arrays(ts[1:], ts[1:], inputs=us[1:]), "held")


@pytest.mark.filterwarnings("ignore:.*had not converged")
def test_a_network_enters_one_equation_and_sees_one_state():
    ts, x0 = np.linspace(0, 2, 9), np.linspace(0.5, 2, 4)[:, None]
    ys = np.stack([x0 * np.exp(-ts), x0**2 * (1 - np.exp(-2 * ts)) / 2], axis=-1)  # y' = x ** 2
    result = fit(
        neuralode.from_arrays(ts, ys, names=["x", "y"]),
        lambda t, y: [-y[0], 0.0],
        **{"neural_into": "y", "neural_sees": "x", "width": 4, "depth": 1, "segment": 0},
        **{"optimiser": "least_squares", "steps": 400, "grow_horizon": False},
    )
    for y in (0.0, 50.0):
        assert result.learned_term(0.0, jnp.array([1.5, y])) == pytest.approx([0, 2.25], abs=0.05)
    assert len(result.plot(kind="learned_term").axes) == 1


@pytest.mark.slow
def test_a_right_model_of_a_chaotic_system_scores_well_over_short_horizons():
    def lorenz(t, y, p):
        return [10 * (y[1] - y[0]), y[0] * (p["rho"] - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]

    ts = np.linspace(0, 20, 500)
    ys = solve_ivp(lorenz, (0, 20), [1, 5, 20], t_eval=ts, args=({"rho": 28},), rtol=1e-9).y.T
    result = fit(neuralode.from_arrays(ts, ys), lorenz, params={"rho": 28.01}, steps=0)
    assert result.score().rmse > result.score().baseline_rmse / 2
    assert result.short_score().rmse < 0.01 * result.short_score().baseline_rmse
    assert result.loses_track


def test_a_trend_is_scored_beside_its_straight_line():
    ts = np.arange(10.0)
    data = neuralode.from_arrays(ts, 3 + 2 * ts)
    result = fit(data, elimination, params={"k": -0.1}, holdout=0.3, steps=0)
    assert result.test_score.baseline_rmse == result.test_score.line_rmse < 1e-12
    assert result.train_score.line_rmse < 1e-12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": {"k": (1, 2)}}, "guess of k lies outside"),
        ({"bounds": {"k": (1, 0)}}, r"must be \(low, high\)"),
        ({"bounds": {"kk": (0, 1)}}, "did you mean 'k'"),
        ({"bounds": {"k": (0, np.inf)}, "optimiser": "lbfgs"}, "takes no bounds"),
        ({"starts": 3, "optimiser": "adam"}, "need the optimiser least_squares"),
        ({"states": ["a", "b"]}, "say with dose_into"),
        ({"states": None}, "name the states"),
        ({"errors": "log"}, "log errors need values above 0"),
        ({"errors": "proportinal"}, "did you mean 'proportional'"),
        ({"observation": lambda t, y, p: [y[0], y[0]]}, "one value a column"),
        ({"initial": {"a": "a0"}}, "not among covariates, params and constants"),
    ],
)
def test_bad_settings_are_named(settings, message):
    data, _ = dosing_study(lambda exact, random: exact - 1)
    with pytest.raises(ValueError, match=message):
        fit(data, elimination, **MODEL | settings)


def test_units_change_nothing_but_rounding():
    ts = np.linspace(0.5, 10, 15)
    noisy = (np.exp(-0.2 * ts) - np.exp(-ts)) * (1 + 0.03 * np.sin(40 * ts))

    def fitted(gut, blood):
        def field(t, y, p):  # nothing tells the size of the middle state
            transfer = p["a"] * y[1] / 1e-9 / gut
            return [-9 * y[0], 9e-9 * y[0] - p["a"] * y[1], blood * transfer - p["e"] / gut * y[2]]

        result = fit(
            neuralode.from_arrays(ts, blood * noisy, names="c"),
            field,
            **{"params": {"a": 1.5, "e": 0.1 * gut}, "states": ["pill", "gut", "c"], "start": 0},
            initial={"pill": gut, "gut": 0, "c": 0},
        )
        return [result.parameters["a"], result.parameters["e"] / gut, len(result.losses)]

    assert fitted(1e-12, 70) == pytest.approx(fitted(1e9, 1e-6), rel=1e-8)
