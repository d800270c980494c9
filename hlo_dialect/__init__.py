"""XLA's HLO as an xDSL dialect. What `__all__` lists is the public interface."""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported on first use, so a command pays only for its own.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
