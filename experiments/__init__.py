"""Experiments from config files: `python -m experiments.train CONFIG`."""
