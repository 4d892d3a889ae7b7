"""Splits each batch over devices, on one machine or, under `jax.distributed`, on several."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from neuralode.settings.validation import SettingsError
from neuralode.training.objective import batch_length, take

# Examples times parameters that a device needs before its share repays the synchronisation.
# A rule and not a timing, so that the same command always gives the same bits.
WORK_PER_DEVICE = 500_000


def is_leader() -> bool:
    """Whether this is the process that reads and writes files."""
    return jax.process_index() == 0


def from_leader(tree: PyTree) -> PyTree:
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


def count_devices(requested: int | None, examples: int, parameters: int) -> int:
    available = jax.device_count()
    if jax.process_count() > 1:
        return available
    if requested is None:
        return max(1, min(available, examples, examples * parameters // WORK_PER_DEVICE))
    if requested > available:
        raise SettingsError(
            f"devices is {requested}, but JAX sees {available}; for more CPU devices, set "
            "JAX_NUM_CPU_DEVICES before JAX starts"
        )
    return requested


class Devices:
    """Parameters are copied to every device, and examples are dealt out among them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.mesh = Mesh(np.array(jax.devices()[:count]), ("examples",))

    def replicate(self, tree: PyTree) -> PyTree:
        return self._place(tree, PartitionSpec())

    def deal(self, batch: PyTree) -> PyTree:
        """Repeats examples to fill every device; `total` gives the repeats no weight."""
        length = batch_length(batch)
        if extra := -length % self.count:
            batch = take(batch, np.arange(length + extra) % length)
        return self._place(batch, PartitionSpec("examples"))

    def total(
        self, function: Callable[..., PyTree], params: PyTree, batch: PyTree, keys: Array
    ) -> PyTree:
        """Sums `function(params, examples, keys, weights)` over the devices' shares."""
        rows = np.arange(batch_length(batch))
        weights = (rows < len(keys)) / len(keys)
        if self.count == 1:
            return function(params, batch, keys, weights)
        dealt = PartitionSpec("examples")
        return jax.shard_map(
            lambda *share: jax.lax.psum(function(*share), "examples"),
            mesh=self.mesh,
            in_specs=(PartitionSpec(), dealt, dealt, dealt),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(params, batch, keys[rows % len(keys)], weights)

    def _place(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        if self.count == 1:
            return tree
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
            jax.tree.map(np.asarray, tree),
        )
