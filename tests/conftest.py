"""Picks what runs the kernels: a CUDA device, real or simulated by `cudasim`, or else `ptxsim` on CPU tensors.

`GRANITE_SWA_TEST_RUNNER=gpu|ptxsim|interpreter` overrides the choice.
"""

import collections
import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

RUNNER = os.environ.get("GRANITE_SWA_TEST_RUNNER") or ("gpu" if torch.cuda.is_available() else "ptxsim")
if RUNNER not in ("gpu", "ptxsim", "interpreter"):
    raise pytest.UsageError(f"GRANITE_SWA_TEST_RUNNER must be gpu, ptxsim or interpreter, got {RUNNER!r}")
if RUNNER == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported, which the package does.
if RUNNER == "ptxsim":  # Once the installed extension has loaded, the simulator's build of it cannot.
    sys.modules["granite_swa_kernels._C"] = None
SIMULATED = RUNNER == "gpu" and "CUDASIM_ARCH" in os.environ
if SIMULATED:
    os.environ["CUDASIM_MODULE"] = importlib.import_module("tests.simulated_extension").for_cudasim()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ.setdefault("GRANITE_SWA_TUNED", str(Path(__file__).parent))  # No tuned table is here: test those shipped.
pytest.register_assert_rewrite("tests.support", "tests.caches")

from granite_swa_kernels.backends import dispatch, plans, registry, tables  # noqa: E402

# The interpreter's time goes by the number of tiles, whatever their size.
INTERPRETER_TILES = {
    f"triton.{kernel}": {"ROWS": rows, "KEYS": 128, "num_warps": 4, "num_stages": 1, "TAIL": 64 * (kernel == "dq")}
    for kernel, rows in {"forward": 256, "dq": 256, "dkv": 256, "kvcache": 16, "chunk": 128}.items()
}


PASSED = collections.Counter()  # the tests in which each backend ran


def _place():
    if SIMULATED:
        return f"on a simulated {os.environ['CUDASIM_ARCH']} device (cudasim), and not on a GPU"
    if RUNNER == "gpu":
        return f"on {torch.cuda.get_device_name()}"
    simulator = "compiled, in the ptxsim simulator" if RUNNER == "ptxsim" else "in Triton's interpreter"
    return f"{simulator}, and not on a GPU"


def pytest_report_header():
    return f"kernels run {_place()}"


def pytest_collection_modifyitems(items):
    """Without a CUDA device, the `gpu` tests are left to a session under cudasim."""
    if RUNNER != "gpu":
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_runtest_logreport(report):
    """Under xdist, the workers' reports bring their `user_properties` here."""
    if report.when == "call" and report.passed:
        PASSED.update(name for key, name in set(report.user_properties) if key == "backend")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("backends")
    for name, backend in registry.DECLARED.items():
        place = "on the CPU" if backend.architectures is None and RUNNER != "gpu" else _place()
        terminalreporter.line(
            f"{name:<8}" + (f"{PASSED[name]} tests passed {place}" if PASSED[name] else "did not run")
        )
    if SIMULATED:
        terminalreporter.line(f"Every test of this session ran {_place()}.")
    elif RUNNER != "gpu":
        terminalreporter.line("This session had no CUDA device, so it left out the tests marked gpu.")


def pytest_runtest_setup(item):
    if SIMULATED and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.fixture(scope="session", autouse=True)
def _hub_layers():
    """cudasim does the same for each of its processes."""
    if RUNNER == "gpu" and not SIMULATED and importlib.util.find_spec("kernels"):
        importlib.import_module("cudasim.hub_layers").install()


@pytest.fixture(autouse=True)
def _independent():
    torch.manual_seed(0)
    plans.clear()  # They outlive a patched table or launcher.
    yield
    torch.cuda.empty_cache()  # Workers share one GPU.


@pytest.fixture(autouse=True)
def _note_backends(request):
    """Each test starts without plans, so a backend that it runs gets planned."""
    attempt = dispatch._plan

    def noting(backend, *arguments):
        attempt(backend, *arguments)
        request.node.user_properties.append(("backend", backend.name))

    with mock.patch.object(dispatch, "_plan", noting):
        yield


@pytest.fixture(scope="session")
def runner():
    return RUNNER


@pytest.fixture(scope="session")
def sized():
    """`sized(small, large)` is `large` only on a real GPU."""
    return lambda small, large: large if RUNNER == "gpu" and not SIMULATED else small


@pytest.fixture
def recorded():
    """Yields the simulator beneath the simulated device, whose `launches` gets every kernel. None on a real GPU."""
    with importlib.import_module("cudasim.kernels").recording() if SIMULATED else contextlib.nullcontext() as simulator:
        yield simulator


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if RUNNER == "gpu" else "cpu")


@pytest.fixture(scope="session")
def half():
    """The 16-bit dtype to test with. The interpreter computes bfloat16 products wrongly."""
    return torch.float16 if RUNNER == "interpreter" else torch.bfloat16


@pytest.fixture
def kernels():
    """Makes Triton kernels runnable for one test. Yields the simulator if that is the runner."""
    triton = pytest.importorskip("triton")
    if RUNNER == "ptxsim":
        import ptxsim

        with ptxsim.device("sm_90", sm_count=4) as simulator:
            yield simulator
        return
    if RUNNER == "interpreter" and triton.__version__.startswith("3.6."):
        numpy = pytest.importorskip("numpy")
        if numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
            pytest.skip("Triton 3.6's interpreter needs NumPy older than 2.4")
    yield None


@pytest.fixture(params=[name for name in registry.BACKENDS if name != "torch"])
def backend(request, monkeypatch):
    """The name of each backend that the runner can run. `torch` takes too few of the shared cases, and has its own."""
    return _runnable(request, monkeypatch)


@pytest.fixture(params=[name for name in registry.CACHE_BACKENDS if name != "hopper"])
def cache_backend(request, monkeypatch):
    """`backend`, for `attention_with_kvcache`. `hopper` has no decode kernel of its own."""
    return _runnable(request, monkeypatch)


@pytest.fixture(params=registry.CACHE_BACKENDS)
def serving_backend(request, monkeypatch):
    """`cache_backend`, for calls with prefill chunks."""
    return _runnable(request, monkeypatch)


def _runnable(request, monkeypatch):
    if request.param != "eager":
        request.getfixturevalue("kernels")
        if request.param == "cuda" and RUNNER == "ptxsim":
            importlib.import_module("tests.simulated_extension").install()
        if reason := registry.unavailable(request.param):
            pytest.skip(f"{request.param}: {reason}")
        if RUNNER == "interpreter":
            monkeypatch.setattr(tables, "entry", lambda problem, work=None: INTERPRETER_TILES)
    return request.param


@pytest.fixture
def kernel_backend(backend):
    """`backend`, for what only the kernels promise."""
    if backend == "eager":
        pytest.skip("applies to kernels only")
    return backend
