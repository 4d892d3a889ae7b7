import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)  # so that sharded code really is sharded


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
