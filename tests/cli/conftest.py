from tests.hf.replaying import graphs

__all__ = ["graphs"]
