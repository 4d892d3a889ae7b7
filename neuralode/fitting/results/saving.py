"""The file format of a trained model."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from neuralode.data import Dataset
from neuralode.fitting.model.scaling import Scale, Scaling
from neuralode.fitting.study import Study
from neuralode.settings.fitting import FitSettings
from neuralode.settings.importing import import_named
from neuralode.settings.validation import SettingsError, validate
from neuralode.storage.archive import (
    Arrays,
    StorageError,
    pack,
    read_archive,
    unpack,
    write_archive,
)
from neuralode.storage.files import MODEL_FILE


def save_fit(path: Path, study: Study, params: PyTree, losses: np.ndarray) -> None:
    mechanism, observation = study.model.field, study.model.observation
    header: dict[str, Any] = {
        "settings": json.loads(study.settings.model_dump_json(fallback=repr)),
        "own_field": mechanism is not None or study.own_network is not None,
        "field": mechanism and mechanism.path,
        "own_observation": observation is not None,
        "observation": observation and observation.path,
    }
    arrays = {"losses": losses, **pack("params", params), **pack("scaling", study.model.scaling)}
    arrays["field_sample"] = study.field_sample(params)
    for name, data in [("data", study.data), ("test", study.test)]:
        if data is not None:
            values = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
            arrays |= {f"{name}.{k}": v for k, v in values.items() if isinstance(v, np.ndarray)}
            labels = {k: v for k, v in values.items() if not isinstance(v, np.ndarray)}
            header[name] = json.loads(json.dumps(labels, default=str))
    write_archive(path, "model", header, arrays)


def read_model(path: Path) -> tuple[dict[str, Any], Arrays]:
    """Reads a model file, the one in a folder, or that of a run's default or only method."""
    if path.is_dir():
        found = [*path.glob(MODEL_FILE), *sorted(path.glob(f"*/{MODEL_FILE}"))]
        if not found:
            raise StorageError(f"there is no {MODEL_FILE} in {path} or its folders")
        path = found[0]
    return read_archive(path, "model", "parameter file")


def restore_params(arrays: Arrays, like: PyTree) -> PyTree:
    if like is None:
        raise StorageError("this file holds a task's parameters; pass their pytree as like=")
    return unpack("params", arrays, like)


def restore_fit(
    header: dict[str, Any], arrays: Arrays, like: Any, observation: Any
) -> tuple[Study, PyTree, np.ndarray]:
    field = _function(header, "field", like, "like")
    observation = _function(header, "observation", observation, "observation")
    settings = validate(FitSettings, header["settings"])
    if not isinstance(field, str | type):
        settings = settings.model_copy(update={"arguments": {}})
    scales = [
        Scale(*(arrays[f"scaling.{name}.{part}"] for part in Scale._fields))
        for name in ("state", "inputs", "covariates", "clock")
    ]
    scaling = Scaling._make([*scales, arrays["scaling.time_scale"]])
    data, test = _dataset("data", header, arrays), None
    if "test" in header:
        test = _dataset("test", header, arrays)
    study = Study(data, field, settings, test, observation, scaling)
    with study.precision():
        first = study.first_params()
    # Until 0.2.0, a start that was not asked to be learned never was.
    late = max(0, first["offsets"].shape[1] - (offsets := arrays["params['offsets']"]).shape[1])
    offsets = np.pad(offsets, [(0, 0), (0, late)])
    params = unpack("params", {**arrays, "params['offsets']": offsets}, first)
    then, now = arrays["field_sample"], study.field_sample(params)
    if then.shape != now.shape or not np.allclose(now, then, 1e-3, 0, equal_nan=True):
        raise StorageError(
            "the field or observation is not the one that this model was fitted with; restore its "
            "code, or pass the original as load(path, like=field)"
        )
    return study, params, arrays["losses"]


def _function(header: dict[str, Any], role: str, given: Any, keyword: str) -> Any:
    if given is None and header.get(role):
        with contextlib.suppress(SettingsError):
            import_named(header[role])
            given = header[role]
    if header.get(f"own_{role}") and given is None:
        raise StorageError(
            f"cannot import this model's {role} ({header[role] or 'it has no import path'}); "
            f"pass it as load(path, {keyword}={role})"
        )
    return given


def _dataset(name: str, header: dict[str, Any], arrays: Arrays) -> Dataset:
    values = {key: _tuples(value) for key, value in header[name].items()}
    values["origin"] = values["origin"] and pd.Timestamp(values["origin"])
    prefix = f"{name}."
    values |= {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    return Dataset(**values)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
