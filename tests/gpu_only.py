"""`pytest -p tests.gpu_only` narrows whatever else was selected to the tests that need a CUDA device."""


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.get_closest_marker("gpu")]
