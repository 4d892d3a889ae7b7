"""Evidence that a gradient is right: each method against a reference, itself cross-checked."""

from neuralode.auditing.comparison import audit
from neuralode.auditing.leaves import relative_error
from neuralode.auditing.reference import reference_gradient
from neuralode.auditing.results import Audit, MethodResult

__all__ = ["Audit", "MethodResult", "audit", "reference_gradient", "relative_error"]
