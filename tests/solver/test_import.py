import subprocess
import sys

PROGRAM = """
import jax
before = dict(jax.config.values)
import neuralode
for name in neuralode.__all__:
    getattr(neuralode, name)
assert {name: jax.config.values[name] for name in before} == before
"""


def test_importing_changes_no_jax_setting():
    assert subprocess.run([sys.executable, "-c", PROGRAM], check=False).returncode == 0
