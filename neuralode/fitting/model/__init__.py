"""The ODE that `fit` learns, its states and its units."""
