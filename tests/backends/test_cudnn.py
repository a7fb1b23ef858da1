"""When `auto` takes cuDNN, where a table names `torch` for full layers, as those of sm_100 and sm_103 do.

FlashAttention-2 computes in its place, so these tests need no cuDNN.
"""

import threading
import types

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from granite_swa_kernels import attention
from granite_swa_kernels.backends import device, tables
from granite_swa_kernels.backends import torch as backend
from granite_swa_kernels.backends.torch import cudnn, launch, libraries
from tests.support import random_call

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def library(monkeypatch, tmp_path):
    """Its `plans` are the passes and lengths that cuDNN was given. It raises in the pass that `fails` names."""
    if not cudnn.is_fastest(torch.device("cuda")):
        pytest.skip("cuDNN is not taken on this GPU")
    notes, capability = types.SimpleNamespace(plans=set(), fails=None), device.current().capability

    def noting(which):
        def run(problem, *results):
            notes.plans.add((which, problem.q.shape[1]))
            if which == notes.fails:
                raise RuntimeError("cuDNN Frontend error: No execution plans support the graph")
            return getattr(libraries.FLASH, which)(problem, *results)

        return run

    stand_in = libraries.Library(noting("forward"), noting("backward"))
    for module in (backend, launch, libraries):
        monkeypatch.setattr(module, "CUDNN", stand_in)
    monkeypatch.setattr(cudnn, "_shapes", [])
    monkeypatch.setattr(cudnn, "_failed", threading.Event())
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91501)
    monkeypatch.setenv("GRANITE_SWA_TUNED", str(tmp_path))
    chosen = {"full/d128/16bit": {"forward": "torch", "backward": "torch"}}
    tables.files.write(tables.files.user_path(capability), chosen, capability, "")
    caches = tables.table, libraries._usable
    for cache in caches:
        cache.cache_clear()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):
        yield notes
    for cache in caches:
        cache.cache_clear()


def call_of(tokens):
    return random_call("cuda", torch.bfloat16, (2, tokens)).replace(dlse=None)


def both_passes(*lengths):
    return {(which, tokens) for which in ("forward", "backward") for tokens in lengths}


def test_inference_waits_for_no_plan_unless_it_names_the_backend(library, recorded):
    call = call_of(64)
    with torch.no_grad():
        call.check({"out": attention(*call.inputs[:3], call.sinks.clone().requires_grad_())})
    assert not library.plans
    assert recorded is None or [x.name for x in recorded.launches] == ["full_forward"]
    attention(*call.inputs, backend="torch")
    assert library.plans == {("forward", 64)}


def test_training_meets_few_plans_and_keeps_using_them(library):
    for tokens in range(64, 71):
        call_of(tokens).run("auto")
    assert library.plans == both_passes(64, 65, 66, 67)
    library.plans.clear()
    for tokens in (69, 65):
        call_of(tokens).verify("auto")
    assert library.plans == both_passes(65)


def test_a_compiled_training_step_takes_it(library):
    compiled = torch.compile(lambda *x, **options: (attention(*x, **options), x[0]), backend="aot_eager")
    call_of(64).run("auto", compiled)
    assert library.plans == both_passes(64)


@pytest.mark.parametrize("cause", ["TORCH_CUDNN_SDPA_AVOID_RECOMPILE", "TORCH_CUDNN_SDPA_DEPRIORITIZED", "9.15.0"])
def test_it_is_avoided_where_it_is_wrong_or_unwanted(cause, library, monkeypatch):
    if cause == "9.15.0":
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91500)
    else:
        monkeypatch.setenv(cause, "1")
    call_of(65).verify("torch")
    assert not library.plans


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_auto_goes_on_without_it_once_it_has_failed(which, library):
    library.fails = which
    with pytest.warns(UserWarning, match="in place of cuDNN, which failed: .*No execution plans"):
        call_of(64).verify("auto")
    library.plans.clear()
    call_of(64).run("auto")
    assert not library.plans
    with pytest.raises(RuntimeError, match="No execution plans"):
        call_of(64).run("torch")
