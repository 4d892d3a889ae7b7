"""A sweep's grid of runs, and its results over seeds."""
