from .replaying import graphs

__all__ = ["graphs"]
