from tests.hf.conftest import graphs

__all__ = ["graphs"]
