"""Neural ODEs in JAX, with adjoint gradients under error control."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use: reading a CSV needs no JAX, and solving no pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
