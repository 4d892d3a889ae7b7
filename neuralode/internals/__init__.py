"""Every use of JAX below its everyday interface. A new JAX release can break only this folder."""
