"""What `auto` takes, and what it does when a backend is broken."""

import collections
import sys
import warnings

import pytest
import torch

from granite_swa_kernels import attention, attention_with_kvcache
from granite_swa_kernels.backends import device, dispatch, hopper, plans, registry
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.flash_attn import flash_attn_func
from tests.caches import cache_call
from tests.cli.test_commands import printed
from tests.support import random_call

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _nothing_has_failed(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(dispatch, "_failed", set())


@pytest.fixture
def launched(recorded):
    """The names of the kernels since the last look."""
    if recorded is None or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a simulated sm_90")

    def names():
        found = [launch.name for launch in recorded.launches]
        recorded.launches.clear()
        return found

    return names


def test_a_small_window_call_takes_tritons_backward(launched):
    """The simulated GPU has 4 SMs, and these calls 2 key heads."""
    for tokens, backward in (
        (2 * hopper.FEWEST_QUERIES_AN_SM - 1, "backward_keys"),
        (2 * hopper.FEWEST_QUERIES_AN_SM, "window_backward"),
    ):
        random_call("cuda", torch.bfloat16, (1, tokens), window=128).verify("auto")
        assert {"window_forward", backward} <= set(launched())


@pytest.mark.parametrize("way", ["flag", "torch"])
def test_determinism_keeps_every_kernel_that_repeats(way, launched):
    q, k, v, sinks = random_call("cuda", torch.bfloat16, (2, 230)).inputs

    def kernels_of(left, deterministic):
        torch.use_deterministic_algorithms(deterministic and way == "torch")
        try:
            options = {"window_size": (left, 0), "deterministic": deterministic and way == "flag"}
            flash_attn_func(q.requires_grad_(), k, v, learnable_sink=sinks, **options).backward(q)
        finally:
            torch.use_deterministic_algorithms(False)
        return set(launched())

    assert {"full_forward", "full_backward"} <= kernels_of(-1, False)
    assert {"full_forward", "backward_keys"} <= kernels_of(-1, True)
    assert {"window_forward", "window_backward"} <= kernels_of(127, True)


def no_gluon(monkeypatch):
    """A name goes, as between releases. Triton's own compiler needs the module."""
    monkeypatch.delitem(sys.modules, "granite_swa_kernels.backends.hopper.launch", raising=False)
    monkeypatch.delattr("triton.experimental.gluon.language.NVMMASharedLayout")
    return "do not import"


def no_compile(monkeypatch):
    """The backward kernel is not its pass's first launch."""

    def fail(*args, **options):
        raise RuntimeError("PassManager::run failed")

    for name in ("full_forward", "full_backward"):
        monkeypatch.setattr(getattr(registry.DECLARED["hopper"].launchers(), name), "warmup", fail)
    return "does not compile .*PassManager::run failed"


@pytest.mark.parametrize("damage", [no_gluon, no_compile])
def test_the_next_backend_runs_in_place_of_a_broken_one(damage, launched, monkeypatch, capsys):
    cause, call = damage(monkeypatch), random_call("cuda", torch.bfloat16, (2, 40))
    with pytest.warns(UserWarning, match=f"in place of hopper: .*{cause}.* Install the Triton release") as warned:
        call.verify("auto")
    assert (len(warned), launched()) == (1, ["forward", "backward_queries", "backward_keys", "sink_gradient"])
    plans.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call.verify("auto")
    with pytest.raises(RuntimeError, match=f"backend='hopper' cannot run this call: .*{cause}"):
        attention(*call.inputs, backend="hopper")
    monkeypatch.setattr(registry, "DECLARED", {"hopper": hopper.BACKEND})
    main(["info"])
    assert printed(capsys.readouterr().out, "backend hopper").startswith("not usable")


def test_without_a_c_compiler_a_gpu_says_why_it_runs_eager(monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable")

    driver, call = pytest.importorskip("triton").runtime.driver, random_call("cuda", torch.float32, (1, 9), dim=8)
    monkeypatch.setattr(type(driver), "active", property(lambda self: fail()))
    with pytest.warns(UserWarning, match="in place of triton: .*Failed to find C compiler.* Install") as warned:
        out = attention(*call.inputs)
    assert len(warned) == 1
    assert "Failed to find C compiler" in registry.unavailable("triton")
    monkeypatch.undo()  # torch may use Triton too
    call.check({"out": out})


def test_a_pass_with_dropout_does_not_change_its_backend_alone(monkeypatch):
    call = random_call("cuda", torch.bfloat16, (2, 40), dim=64, dropout_p=0.3)
    monkeypatch.setattr(registry.DECLARED["triton"].launchers().backward_queries, "warmup", None)
    with pytest.raises(RuntimeError, match="backward_queries does not compile"):
        call.run("auto")


@pytest.fixture
def failing_load(launched, monkeypatch):
    """Makes the driver refuse the forward kernel of `hopper` with a message, or with None load it again."""
    utils = pytest.importorskip("triton").runtime.driver.active.utils
    load, kernel = utils.load_binary, registry.DECLARED["hopper"].launchers().full_forward
    monkeypatch.setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder))

    def fail_with(message):
        def load_or_fail(name, *args):
            if message and name == "full_forward":
                raise RuntimeError(f"Triton Error [CUDA]: {message}")
            return load(name, *args)

        monkeypatch.setattr(utils, "load_binary", load_or_fail)

    return fail_with


def test_a_gpu_that_was_full_keeps_its_kernels(failing_load, launched):
    call = random_call("cuda", torch.bfloat16, (2, 40))
    failing_load("out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        attention(*call.inputs)
    failing_load(None)
    call.check({"out": attention(*call.inputs)})
    assert launched() == ["full_forward"]


def test_a_kernel_that_did_not_load_is_not_taken_the_second_time(failing_load, launched):
    call = random_call("cuda", torch.bfloat16, (2, 40))
    failing_load("device kernel image is invalid")
    with pytest.raises(RuntimeError, match="image is invalid"):
        attention(*call.inputs, backend="hopper")
    with pytest.warns(UserWarning, match="in place of hopper: .*image is invalid"):
        call.check({"out": attention(*call.inputs)})
    assert launched() == ["forward"]


@pytest.mark.parametrize(
    ("words", "dense", "decode"),
    [("hopper", ["forward"], "cuda"), ("cuda, torch", ["full_forward"], "triton"), ("triton", ["full_forward"], None)],
)
def test_auto_keeps_off_disabled_backends(words, dense, decode, launched, monkeypatch):
    monkeypatch.setenv("GRANITE_SWA_DISABLE", words)
    call = random_call("cuda", torch.bfloat16, (2, 40))
    call.check({"out": attention(*call.inputs)})
    assert launched() == dense
    cache_call("cuda", torch.bfloat16, [9, 30]).verify("auto")
    built = not registry.unavailable("cuda")
    expected = {decode == "cuda" and built} if decode else set()
    assert {name.startswith("_ZN") for name in launched()} == expected  # C++ names are mangled


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("cache_backend", ["triton", "cuda"], indirect=True)
@pytest.mark.parametrize(("words", "driver"), [("", 12030), ("", 12020), ("dependent_launch", 12030)])
def test_dependent_launch_needs_cuda_12_3_and_can_be_disabled(words, driver, cache_backend, recorded, monkeypatch):
    assert device.driver_version() >= 1000 * int(torch.version.cuda.split(".")[0])
    monkeypatch.setenv("GRANITE_SWA_DISABLE", words)
    monkeypatch.setattr(device, "driver_version", lambda: driver)
    call = cache_call("cuda", torch.bfloat16, [9, 30])
    call.check(*attention_with_kvcache(*call.inputs, return_lse=True, backend=cache_backend, **call.options))
    assert any(launch.dependent for launch in recorded.launches) == ((words, driver) == ("", 12030))
