"""Reading and checking a config, without importing JAX."""
