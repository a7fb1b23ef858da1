import pytest


@pytest.fixture
def simulate(runner):
    """Opens a simulated Hopper GPU with the given options."""
    if runner != "ptxsim":
        pytest.skip("needs the ptxsim simulator")
    return lambda **options: __import__("ptxsim").device("sm_90", **options)
