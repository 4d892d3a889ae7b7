"""What users set, checked without importing JAX."""
