"""Checks an implementation against the oracle at the size that is timed.

The oracle computes only a few runs of queries, called probes. With `dout` zero everywhere else, it also gives the
whole of every gradient: its own values at the probes and their keys, and zero in the rest.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from granite_swa_kernels import oracle

from .cases import Case
from .implementations.fold import Attend
from .timing import Fields

PROBE_QUERIES = 72


def probes(case: Case) -> list[tuple[range, range]]:
    """(queries, keys) at the batch's end, start and middle, as far as they share no keys."""
    documents = case.documents
    found: list[tuple[range, range]] = []
    for document, part in (
        (documents[-1], slice(-PROBE_QUERIES, None)),
        (documents[0], slice(PROBE_QUERIES)),
        (documents[(len(documents) - 1) // 2], slice(-PROBE_QUERIES, None)),
    ):
        queries = document[part]
        keys = range(max(document.start, queries.start - (case.window or len(document)) + 1), queries.stop)
        if all(keys.stop <= other.start or other.stop <= keys.start for _, other in found):
            found.append((queries, keys))
    return found


def check(case: Case, attend: Attend, inputs: Sequence[Tensor], dout: Tensor | None, with_sinks: bool) -> Fields:
    """Checks `out`, and the gradients if `dout` is given."""
    q, k, v, sinks = inputs
    query_runs, key_runs = zip(*probes(case), strict=True)
    (queries, cu_q), (keys, cu_k) = _indices(query_runs, case.device), _indices(key_runs, case.device)

    def at(tensor: Tensor, tokens: Tensor) -> Tensor:
        return tensor.detach().flatten(0, 1)[tokens]

    out = attend(q, k, v, sinks)
    results = {"out": at(out, queries)}
    faults = [] if out.isfinite().all() else ["out is not finite"]
    if dout is not None:
        sparse, dout = torch.zeros_like(dout), at(dout, queries)
        sparse.flatten(0, 1)[queries] = dout
        dq, dk, dv, *dsinks = torch.autograd.grad(out, inputs if with_sinks else inputs[:3], sparse)
        for name, gradient, tokens in (("dq", dq, queries), ("dk", dk, keys), ("dv", dv, keys)):
            results[name] = at(gradient, tokens)
            if gradient.count_nonzero() != results[name].count_nonzero():
                faults.append(f"{name} is not zero where no gradient flows")
        if with_sinks:
            results["dsinks"] = dsinks[0]
    del out
    errors = oracle.errors(
        results,
        *(at(q, queries), at(k, keys), at(v, keys), sinks.detach() if with_sinks else None),
        dout=dout,
        window=case.window,
        scale=case.scale,
        cu_seqlens_q=cu_q,
        cu_seqlens_k=cu_k,
    )
    return verdict(errors, faults)


def against(result: Tensor, plain: Tensor, exact: Tensor) -> oracle.Error:
    """Allows `result` twice the error of `plain`."""
    ours, theirs = ((x - exact).abs() for x in (result, plain))
    largest, rms = ((measure(ours).item(), 2 * measure(theirs).item()) for measure in (torch.max, _rms))
    return oracle.Error(*largest, *rms)


def verdict(errors: Mapping[str, oracle.Error], faults: Sequence[str] = ()) -> Fields:
    """A row's status, with what was wrong."""
    faults = [
        *faults,
        *(
            f"{name}: largest error {e.largest:.2g} (allowed {e.largest_allowed:.2g}), "
            f"RMS error {e.rms:.2g} (allowed {e.rms_allowed:.2g})"
            for name, e in errors.items()
            if not e.passed
        ),
    ]
    return {"status": "wrong", "note": "; ".join(faults)} if faults else {"status": "ok"}


def _rms(errors: Tensor) -> Tensor:
    return errors.square().mean().sqrt()


def _indices(runs: Sequence[range], device: str) -> tuple[Tensor, Tensor]:
    """The runs end to end, and their cumulative lengths."""
    tokens = torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])
    return tokens, torch.tensor([0, *itertools.accumulate(map(len, runs))], device=device)
