"""The optimisation loop. `fit` and every experiment run on it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from rich import progress as bars
from rich.console import Console

from neuralode.settings.training import LoopSettings
from neuralode.settings.validation import SettingsError
from neuralode.storage.archive import digest
from neuralode.training.checkpoint import History, RunPosition, load_checkpoint, save_checkpoint
from neuralode.training.failures import is_refusal
from neuralode.training.least_squares import LeastSquares
from neuralode.training.objective import Objective, batch_length
from neuralode.training.optimisers import (
    LBFGS,
    Optimiser,
    OptimiserState,
    Verdict,
    make_optimiser,
    schedule_factor,
)
from neuralode.training.parallel import Devices, count_devices, from_leader, is_leader
from neuralode.training.step import FIRST_STEP_LIMIT, TrainingStep

SECONDS_BETWEEN_CHECKPOINTS = 1.0
MOST_SKIPS = 20  # in a row
TRAINING_PER_SAVING = 10  # a large model is saved less often, to spend its time training


class TrainingError(RuntimeError):
    """Training could not go on. `best` is the fit with the lowest loss before that."""

    def __init__(self, message: str, best: Any) -> None:
        super().__init__(message)
        self.best = best


class GradientSource(Protocol):
    def gradient(self, position: RunPosition, batch: PyTree) -> PyTree:
        """The gradient that training would get on `batch`, at no further compilation."""


class Trained(NamedTuple):
    """After a `failure`, `params` are the best of the stage that failed."""

    params: PyTree
    history: History
    options: dict[str, Any]  # for `solve`, as last used
    devices: int = 1
    steps_now: int = 0  # taken in this call, as opposed to restored
    converged: bool = False
    failure: str | None = None


def train(
    objective: Objective,
    settings: LoopSettings,
    options: Mapping[str, Any],
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
    label: str | None = None,
    probe: Callable[[GradientSource, RunPosition], dict[str, Any] | None] | None = None,
    on_save: Callable[[History], None] | None = None,
) -> Trained:
    """Minimises `objective`, handing `options` to its loss for `solve`.

    Resumes from `checkpoint` if that exists, and keeps it up to date. A `label` turns the progress
    bar on. `probe` is called before each step, and what it returns is kept in `history.probes`.
    """
    by_scipy = settings.optimiser == "least_squares"
    if by_scipy and not objective.residuals:
        raise SettingsError("least_squares needs a loss that returns residuals; use lbfgs")
    optimiser = None if by_scipy else make_optimiser(settings, objective.search.bounds)
    position, history = _first_position(objective, optimiser, settings, seed), History()
    identity = {
        **settings.model_dump(include=set(LoopSettings.model_fields)),
        **{key: _described(value) for key, value in options.items()},
        "seed": seed,
        "problem": objective.identity,
        "data": digest(objective.stages[-1].batches(0)) if objective.identity is None else None,
    }
    if not is_leader():
        checkpoint = label = None
    if checkpoint and checkpoint.exists():
        position, history, identity = load_checkpoint(checkpoint, identity, position)
    if optimiser:  # least squares runs whole in each process
        position = from_leader(position)
    position = _with_python_counters(position)
    budgets = _stage_budgets(objective, settings.steps)
    failure, restored_steps = None, position.step
    due = time.monotonic()  # saving after the first step finds an unwritable folder at once

    def keep(reached: RunPosition, save: bool = False) -> None:
        nonlocal position, due
        position, began = reached, time.monotonic()
        if checkpoint and (save or began >= due):
            save_checkpoint(checkpoint, identity, position, history)
            if on_save:
                on_save(history)
            spent = time.monotonic() - began
            due = began + max(SECONDS_BETWEEN_CHECKPOINTS, TRAINING_PER_SAVING * spent)

    def before_step(source: GradientSource, at: RunPosition) -> None:
        show(sum(budgets[: at.stage]) + at.stage_step if optimiser else at.step, history)
        if probe and (found := probe(source, at)):
            history.probes[at.step] = found

    with _progress_bar(label, settings.steps) as show:
        try:
            if optimiser:
                # As many devices as before, if they exist, since their number changes the rounding.
                devices = Devices(count_devices(min(position.devices, jax.device_count()), 0, 0))
                position = position._replace(state=devices.replicate(position.state))
                take_step = TrainingStep(objective, optimiser, options, devices, history)
                while position.stage < len(budgets) and failure is None:
                    if position.stage_step >= budgets[position.stage]:
                        position = _next_stage(position, take_step)
                        continue
                    before_step(take_step, position)
                    position, failure = _advance(position, take_step, settings)
                    keep(position)
                options = take_step.options(position)
            elif position.stage < len(budgets):
                position, failure = LeastSquares(
                    objective, options, position, history, budgets, before_step, keep
                ).run()
        except KeyboardInterrupt:
            del history.loss[position.step :], history.seconds[position.step :]
            history.skipped = [step for step in history.skipped if step < position.step]
            keep(position, save=True)
            raise
        keep(position, save=True)
        if failure is None:
            show(settings.steps, history)

    params = jax.device_get(position.best if failure else position.state.params)
    recent = history.loss[-20:] if position.stage_step >= 20 else [0.0, math.inf]
    settled = np.ptp(recent) <= 1e-4 * abs(min(recent))
    converged = failure is None and bool(position.stage_step < budgets[-1] or settled)
    return Trained(
        eqx.combine(params, objective.params),
        history,
        dict(options),
        devices.count if optimiser else 1,
        position.step - restored_steps,
        converged,
        failure,
    )


def _advance(
    position: RunPosition, take_step: TrainingStep, settings: LoopSettings
) -> tuple[RunPosition, str | None]:
    """Takes one step. On failure, gives the reason and stays put."""
    stage = take_step.objective.stages[position.stage]
    batch = stage.batches(position.step)
    outcome = take_step(position, batch, stage.rate * schedule_factor(settings, position.step))
    if not outcome.solved and (limit := take_step.larger_limit(position, batch)):
        return position._replace(step_limit=limit), None
    if outcome.verdict == Verdict.FAILED:
        # An easier stage may be unsolvable where the real problem is not, as when a segment
        # starts from a noisy value outside the field's domain. L-BFGS has lost nothing by trying.
        is_last = position.stage == len(take_step.objective.stages) - 1
        if isinstance(take_step.optimiser, LBFGS) and not is_last:
            return _next_stage(position, take_step), None
        reason = take_step.explain_failure(position, batch)
        if is_refusal(reason) and not isinstance(take_step.optimiser, LBFGS):
            if (skipped := _skip(position, take_step)) is not None:
                return skipped, None
            if stage.optional:
                return position._replace(stage=len(take_step.objective.stages)), None
        return position, f"at step {position.step}: {reason}"

    take_step.history.loss.append(outcome.loss)
    take_step.history.seconds.append(outcome.seconds)
    if outcome.loss < position.best_loss:
        scored = outcome.state if isinstance(take_step.optimiser, LBFGS) else position.state
        position = position._replace(best=scored.params, best_loss=outcome.loss)
    position = position._replace(
        state=outcome.state, step=position.step + 1, stage_step=position.stage_step + 1
    )
    if outcome.verdict == Verdict.CONVERGED:
        position = _next_stage(position, take_step)
    return position, None


def _skip(position: RunPosition, take_step: TrainingStep) -> RunPosition | None:
    """Passes over a batch whose gradient was refused, unless too many were in a row."""
    history, state = take_step.history, position.state
    if history.skipped[-MOST_SKIPS:] == list(range(position.step - MOST_SKIPS, position.step)):
        return None
    if position.step - 1 in history.skipped[-1:]:  # it is not just one batch, so back away
        pair = jax.device_get((state.params, position.best))
        nearer = jax.tree.map(lambda now, best: np.asarray((now + best) / 2), *pair)
        state = state._replace(params=take_step.devices.replicate(nearer))
    history.skipped.append(position.step)
    history.loss.append(history.loss[-1] if history.loss else math.nan)
    history.seconds.append(0.0)
    return position._replace(
        state=state, step=position.step + 1, stage_step=position.stage_step + 1
    )


def _next_stage(position: RunPosition, take_step: TrainingStep) -> RunPosition:
    position = position._replace(stage=position.stage + 1)
    if position.stage == len(take_step.objective.stages):
        return position
    state = position.state
    if isinstance(take_step.optimiser, LBFGS):  # what it remembers is of the previous loss
        fresh = jax.jit(take_step.optimiser.init)(jax.device_get(state.params))
        state = take_step.devices.replicate(fresh)
    return position._replace(state=state, stage_step=0, best_loss=math.inf)


def _first_position(
    objective: Objective, optimiser: Optimiser | None, settings: LoopSettings, seed: int
) -> RunPosition:
    params = jax.device_get(eqx.filter(objective.params, eqx.is_inexact_array))
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    if size == 0:
        raise SettingsError("there is nothing to learn: the parameters hold no float arrays")
    state = OptimiserState(params, None, math.inf, None)
    if optimiser:
        state = jax.jit(optimiser.init)(params)
    devices = count_devices(settings.devices, batch_length(objective.stages[-1].batches(0)), size)
    key = np.array([1, seed], np.uint32)  # the data of a key, but not of `jax.random.key(seed)`
    return RunPosition(state, state.params, math.inf, key, 0, 0, 0, devices, FIRST_STEP_LIMIT)


def _described(option: object) -> object:
    """A user's solver or method is known by its type."""
    return option if isinstance(option, str | float | int | None) else type(option).__name__


def _with_python_counters(position: RunPosition) -> RunPosition:
    state, best, best_loss, key, *counters = position
    return RunPosition(state, best, float(best_loss), np.asarray(key), *map(int, counters))


def _stage_budgets(objective: Objective, steps: int) -> list[int]:
    shares = np.cumsum([0.0] + [stage.share for stage in objective.stages])
    return np.diff(np.floor(steps * (shares / shares[-1])).astype(int)).tolist()


@contextmanager
def _progress_bar(label: str | None, steps: int) -> Iterator[Callable[[int, History], None]]:
    with bars.Progress(
        bars.TextColumn("{task.description:<10}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("step {task.fields[step]}  loss {task.fields[loss]:.4g}"),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True, force_jupyter=False),
        refresh_per_second=4,
        disable=label is None,
    ) as bar:
        task = bar.add_task(label or "", total=steps, step=0, loss=math.nan)

        def show(done: int, history: History) -> None:
            loss = history.loss[-1] if history.loss else math.nan
            bar.update(task, completed=done, step=len(history.loss), loss=loss)

        yield show
