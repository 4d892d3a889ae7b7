"""The gradient methods, one to a file, and what makes JAX's transformations reach them."""

from neuralode.core.choices import unknown_choice
from neuralode.gradients.adjoint.method import Adjoint
from neuralode.gradients.backprop import Backprop
from neuralode.gradients.backsolve import Backsolve
from neuralode.gradients.forward import Forward
from neuralode.gradients.reversible import Reversible
from neuralode.transforms.method import Gradient

METHODS: dict[str, type[Gradient]] = {
    method.name: method for method in (Adjoint, Backsolve, Backprop, Forward, Reversible)
}


def find_gradient(gradient: str | Gradient) -> Gradient:
    if isinstance(gradient, Gradient):
        return gradient
    if gradient not in METHODS:
        raise ValueError(unknown_choice("gradient", str(gradient), METHODS))
    return METHODS[gradient]()
