import os

# Compiling is most of the tests' time. `make test-all` sets this to 0, and so tests optimised code.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)  # so that sharded code really is sharded
jax.config.update("jax_default_matmul_precision", "highest")  # no TF32 in the tests' own fields


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def two_devices():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
