"""The default gradient: its step, the coefficients of that step, and its error control."""
