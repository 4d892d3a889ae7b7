"""What lets `jit`, `grad`, `jvp` and `vmap` reach a solve, whichever method differentiates it."""
