"""Measurements from a file, a DataFrame or arrays, as series ready to fit."""

from neuralode.data.arrays import from_arrays
from neuralode.data.csv_file import read_csv
from neuralode.data.dataset import DataError, Dataset
from neuralode.data.frame import from_frame

__all__ = ["DataError", "Dataset", "from_arrays", "from_frame", "read_csv"]
