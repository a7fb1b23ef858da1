"""What each clock times."""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch

from bench import timing
from bench.attention import AttentionWork
from bench.cases import Unsupported
from bench.changing import ChangingWork
from tests.bench.tiny import altered, case, measure

pytestmark = pytest.mark.usefixtures("no_clock")


@pytest.mark.parametrize("kind", ["time", "host"])
def test_a_chain_feeds_each_layer_the_last_and_reports_one(kind, monkeypatch):
    calls, gradients = [], []

    def logged(attend, q, *others):
        calls.append((q, out := attend(q, *others)))
        others[2].register_hook(gradients.append)
        return out

    def clock(run, device, rounds):
        calls.clear(), gradients.clear(), run()
        return {"us": 120.0, "low": 60.0, "high": 240.0, "samples": 1}

    monkeypatch.setattr(timing, "host_time" if kind == "host" else "device_time", clock)
    monkeypatch.setattr(timing, "python_time", lambda *_: {"python_us": 360.0})
    row = measure(AttentionWork(case(kind=kind, length=40)), altered(logged), "chain")
    assert row == {"status": "ok", "us": 10, "low": 5, "high": 20, "samples": 1} | (
        {"python_us": 30} if kind == "time" else {}
    )
    assert [q is out for (_, out), (q, _) in itertools.pairwise(calls)] == [True] * 11
    assert len(gradients) == 12


def test_a_changing_length_is_new_at_each_call_of_each_pass():
    seen, work = [], ChangingWork(case(kind="changing", length=40))
    logged = altered(lambda attend, q, *others: (seen.append((q.shape[1], q.is_contiguous())), attend(q, *others))[1])
    assert [measure(work, logged, pass_)["status"] for pass_ in ("inference", "both")] == ["ok"] * 2
    assert seen == [(length, True) for length in (20, *range(39, 34, -1), 20, *range(34, 29, -1))]
    assert measure(work, "auto", "chain")["status"] == "ok"


def test_a_changing_length_is_checked_at_another_length():
    work = ChangingWork(case(kind="changing", length=40))
    only_at_40 = altered(lambda attend, q, *others: attend(q, *others) * q.shape[1] / 40)
    assert measure(work, only_at_40, "forward")["status"] == "wrong"
    assert measure(ChangingWork(case(window=None, kind="changing", length=40)), "sdpa", "both")["status"] == "ok"


@pytest.mark.parametrize("name", ["cudnn", "flex", "sdpa", "transformers"])
def test_a_changing_length_refuses_masks_and_plans_for_one(name):
    with pytest.raises(Unsupported, match="one length"):
        measure(ChangingWork(case(kind="changing", length=40)), name, "forward")


@pytest.mark.gpu
def test_device_time_says_when_the_host_fell_behind():
    calls = torch.zeros((), device="cuda")
    row = timing.device_time(lambda: calls.add_(1).item(), "cuda", rounds=3)
    # One call is a trial, and the first round is tried again behind a longer rest.
    assert (row["host_bound"], calls.item()) == (True, 1 + row["samples"] * 4 // 3)


@pytest.mark.gpu
@pytest.mark.real_gpu("the host must run ahead of the device")
def test_device_time_leaves_out_the_host():
    x = torch.zeros((), device="cuda")
    assert "host_bound" not in timing.device_time(lambda: x.add_(1), "cuda", rounds=3)


@pytest.mark.parametrize(("host", "device", "from_python"), [(100, 300, 305), (300, 100, 305), (1, 10000, 10001)])
def test_from_python_the_slower_side_counts_and_in_host_time_the_host(monkeypatch, host, device, from_python):
    """A stand-in queue, in microseconds: the device starts a call once it is issued and the last has ended."""
    at = SimpleNamespace(host=0, device=0)

    def run():
        at.host += host
        at.device = max(at.device, at.host) + device

    monkeypatch.setattr(timing, "once", lambda run, _: (host + device) / 1e6)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: at.host / 1e6))
    monkeypatch.setattr(timing, "synchronize", lambda device: setattr(at, "host", max(at.host, at.device)))
    assert timing.python_time(run, "cuda", 3)["python_us"] == pytest.approx(from_python, rel=1e-3)
    assert timing.host_time(run, "cuda", 3)["us"] == host
    assert timing.python_time(run, "cpu", 3) == {}


@pytest.mark.gpu
@pytest.mark.real_gpu("two kernels must run at once")
def test_sms_are_held_throughout_the_timing_and_then_released():
    from bench import contention

    with contention.held_sms("cuda"):  # It raises unless its kernel is still running at the end.
        pass
    assert torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_a_timing_that_outlasts_the_holding_kernel_is_refused(monkeypatch):
    from bench import contention

    monkeypatch.setattr(contention, "MOST_NANOSECONDS", 1000)
    with pytest.raises(RuntimeError, match="ended before"), contention.held_sms("cuda"):
        torch.cuda.synchronize()


@pytest.mark.parametrize(("flag", "nanoseconds"), [(0, 10**10), (1, 1000)])
def test_the_holding_kernel_ends_by_its_flag_or_its_limit(kernels, runner, device, flag, nanoseconds):
    if runner == "interpreter":
        pytest.skip("the interpreter runs no PTX")
    from bench import contention

    flag = torch.tensor([flag], dtype=torch.int32, device=device)
    kernel = contention._hold[(8,)](flag, nanoseconds, num_warps=contention.WARPS)
    timing.synchronize(device.type)
    assert re.search(r"(?s)(\$L__BB\w+):.*ld\.volatile.*bra(\.uni)?\s+\1;", kernel.asm["ptx"])  # It polls in the loop.
    assert kernel.n_regs * 32 * contention.WARPS >= 2**13
