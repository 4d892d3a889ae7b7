"""`audit`: run each gradient method and judge it against the reference."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from neuralode.auditing.calling import Loss, LossError, check_options, draws_random_numbers
from neuralode.auditing.differences import Mismatch, cross_check
from neuralode.auditing.leaves import Leaves, as_parameters, named_leaves, norm, ratio, widened
from neuralode.auditing.measuring import measure
from neuralode.auditing.reference import RTOL, Solved, solve_reference
from neuralode.auditing.results import Audit, MethodResult
from neuralode.auditing.sizes import usual_sizes
from neuralode.auditing.step_placement import unless_step_dependent, worst_loss
from neuralode.core.failures import failure_reason
from neuralode.gradients import find_gradient

METHODS = ("adjoint", "backsolve", "backprop", "forward")
MAX_FORWARD_PARAMETERS = 256
DEFAULT_RTOL = 1e-3


def audit(
    loss: Loss,
    params: PyTree,
    *args: Any,
    methods: Any = None,
    tolerance: float | None = None,
    **solve_options: Any,
) -> Audit:
    """Check each gradient method on your own loss.

        def loss(field, **options):
            return jnp.sum(neuralode.solve(field, y0, ts, **options).ys[-1] ** 2)

        print(neuralode.audit(loss, field, rtol=1e-5))

    Args:
        loss: `loss(params, *args, **solve_options)`, which hands the options on to `solve`.
        params: any pytree. Its floating-point leaves are differentiated.
        *args: data for the loss. Unlike what it closes over, these are widened to float64.
        methods: gradient names or objects. By default all, though "forward", which costs a solve
            for each parameter, only for up to 256 of them.
        tolerance: the largest relative error that passes. By default 100 times `rtol`.
        **solve_options: the settings to judge, such as `solver`, `rtol` and `atol`.
    """
    params = as_parameters(params)
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance!r}")
    check_options(loss, solve_options)
    notes: list[str] = []
    chosen = _chosen_methods(methods or solve_options.pop("gradient", None), params, notes)

    rounding = max(float(jnp.finfo(jnp.result_type(x)).eps) for x in _float_leaves(params))
    wide = draws_random_numbers(loss, params, args, solve_options) and rounding > RTOL
    if wide:
        notes.append(
            "The loss draws random numbers, which change with the precision, so every method ran "
            "in float64."
        )
    rtol = solve_options.get("rtol", DEFAULT_RTOL)
    tolerance = tolerance or max(100 * rtol, 1000 * RTOL, 1000 * rounding)

    solved = _reference(loss, params, args, solve_options, notes)
    measured = {
        name: measure(loss, params, args, solve_options | {"gradient": method}, wide)
        for name, method in chosen.items()
    }
    results = {name: result for name, (result, _) in measured.items()}
    if solved is None:
        return Audit(results, tolerance, "failed", notes=tuple(notes))

    method_losses = [losses for _, losses in measured.values() if losses]
    sizes = usual_sizes(solved, widened(params), method_losses, tolerance)
    mismatches = cross_check(solved, widened(params), sizes)
    refuted = [mismatch for mismatch in mismatches if mismatch.differences is not None]
    exact = named_leaves(solved.gradient)
    results = {
        name: _judged(result, exact, sizes.gradient, tolerance, refuted)
        for name, result in results.items()
    }
    if any(result.ok for result in results.values()):
        losses = solved.value, worst_loss(solved, widened(params), solve_options)
        allowed = tolerance * sizes.nearby_loss
        results = {
            name: unless_step_dependent(result, *losses, allowed)
            for name, result in results.items()
        }
    stand_ins = {name for name, leaf in exact.items() if sizes.gradient[name] != norm(leaf)}
    return Audit(
        results,
        tolerance,
        "disagree" if refuted else "inconclusive" if mismatches else "agree",
        solved.value,
        solved.gradient,
        near_zero=tuple(sorted(stand_ins - {mismatch.leaf for mismatch in refuted})),
        notes=(*notes, *_explanations(mismatches, results, solved.value, tolerance)),
    )


def _reference(
    loss: Loss, params: PyTree, args: tuple[Any, ...], options: dict[str, Any], notes: list[str]
) -> Solved | None:
    def traced_afresh(*args: Any, **options: Any) -> Any:
        return loss(*args, **options)  # in a notebook, what `loss` reads may have changed

    try:
        solved = solve_reference(traced_afresh, params, args, options)
    except RuntimeError as error:
        reason = failure_reason(error)
    except LossError:
        raise
    except TypeError as error:  # it was traced in the caller's precision, so float64 is the cause
        reason = (
            f"the loss does not run in float64 ({failure_reason(error)}). Pass its data after "
            "params, so that it is widened too, and fix no dtype inside it."
        )
    else:
        numbers = [solved.value, *map(norm, named_leaves(solved.gradient).values())]
        if all(map(math.isfinite, numbers)):
            return solved
        reason = "the loss or its gradient is not finite, even in a tight solve."
    notes.append(f"There is no reference: {reason}")
    return None


def _float_leaves(params: PyTree) -> list[Any]:
    return jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))


def _chosen_methods(methods: Any, params: PyTree, notes: list[str]) -> dict[str, Any]:
    if methods is None:
        count = sum(leaf.size for leaf in _float_leaves(params))
        methods = METHODS if count <= MAX_FORWARD_PARAMETERS else METHODS[:-1]
        if count > MAX_FORWARD_PARAMETERS:
            notes.append(
                f"forward was left out: it costs a solve for each of {count:,} parameters."
            )
    if isinstance(methods, str) or not isinstance(methods, Sequence):
        methods = [methods]
    return {name if isinstance(name, str) else repr(name): find_gradient(name) for name in methods}


def _judged(
    result: MethodResult,
    exact: Leaves,
    sizes: dict[str, float],
    tolerance: float,
    refuted: list[Mismatch],
) -> MethodResult:
    if result.verdict == "failed":
        return result
    leaves = named_leaves(result.gradient)
    errors = {name: ratio(norm(leaves[name] - exact[name]), sizes[name]) for name in leaves}
    errors |= {mismatch.leaf: mismatch.error_of(leaves[mismatch.leaf]) for mismatch in refuted}
    worst = max(errors, key=errors.__getitem__)
    result = dataclasses.replace(result, errors=errors)
    if refuted:
        return dataclasses.replace(result, verdict="wrong", reason="finite differences disagree")
    if errors[worst] > tolerance:
        how = "is not finite" if math.isinf(errors[worst]) else f"is off by {errors[worst]:.2g}"
        return dataclasses.replace(result, verdict="wrong", reason=f"the gradient in {worst} {how}")
    return dataclasses.replace(result, verdict="ok")


def _explanations(
    mismatches: list[Mismatch], results: dict[str, MethodResult], value: float, tolerance: float
) -> list[str]:
    notes = []
    if refuted := [mismatch for mismatch in mismatches if mismatch.differences is not None]:
        leaf, _, expected, measured = refuted[0]
        others = f" (and in {len(refuted) - 1} more leaves)" if len(refuted) > 1 else ""
        notes.append(
            f"In {leaf}{others}, finite differences give {measured:.6g} where the reference gives "
            f"{expected:.6g}. Differentiation misses something: a discontinuity that moves with "
            "the parameters (declare it with jumps= or event=), a kink, or a stop_gradient."
        )
    elif mismatches:
        notes.append(
            f"Finite differences did not settle in {mismatches[0].leaf}: the loss is noisy, "
            "chaotic or discontinuous there, so the reference is not confirmed."
        )
    for result in results.values():
        if result.verdict == "wrong" and not math.isclose(
            result.loss or 0, value, rel_tol=tolerance
        ):
            notes.append(
                f"The loss itself is {result.loss:.6g} where the reference has {value:.6g}. If the "
                "field has a pulse or a switch, declare it with jumps= or cap the steps with "
                "dtmax=; otherwise tighten rtol and atol, or shorten dt."
            )
            break
    return notes
