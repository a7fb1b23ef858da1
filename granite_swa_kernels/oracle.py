"""The formula of attention written densely, and the test that a backend's results must pass against it.

It shares no code with the backends. Results go by the names `out`, `lse`, `dq`, `dk`, `dv` and `dsinks`:

    oracle.check({"out": out, "dq": q.grad}, q, k, v, sinks, dout=dout, window=128)
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**24
_FEW = 1024  # errors of the largest size that would add up to all of a result's
_NEIGHBOURS = 16


class Error(NamedTuple):
    """How far one result is from the float64 one, and how far it may be."""

    largest: float
    largest_allowed: float
    rms: float
    rms_allowed: float

    @property
    def passed(self) -> bool:
        return self.largest <= self.largest_allowed and self.rms <= self.rms_allowed  # False for NaN


def check(results: Mapping[str, Tensor], *inputs: Tensor | None, **options: Any) -> None:
    """Raises AssertionError unless every result passes. Takes the arguments of `errors`."""
    failures = [
        f"{name}: largest error {e.largest:.3g} (allowed {e.largest_allowed:.3g}), "
        f"RMS error {e.rms:.3g} (allowed {e.rms_allowed:.3g})"
        for name, e in errors(results, *inputs, **options).items()
        if not e.passed
    ]
    if failures:
        raise AssertionError("; ".join(failures))


def errors(results: Mapping[str, Tensor], *inputs: Any, rows: slice | None = None, **options: Any) -> dict[str, Error]:
    """Measures each result. `inputs` (q, k, v and perhaps sinks) and `options` go to `reference`.

    The largest and the RMS error may each be twice that of plain PyTorch in the inputs' dtype, plus one rounding.
    In a small sample PyTorch's may be small by luck, so there it is the largest on this input and on 16 that are a
    rounding or so away. The result's own error is always that on this input alone.

    To check part of a long input, pass `rows`, the query rows to compare (`out`, `lse` and `dq` only), or slice the
    inputs and results alike down to one sequence or one key head with its query heads.
    """
    found = _errors(results, inputs, rows, options)
    for neighbour in range(_NEIGHBOURS):
        if not (unlucky := [name for name, e in found.items() if not e.passed and _rests_on_few(e, results[name])]):
            break
        generator = torch.Generator(inputs[0].device).manual_seed(neighbour)
        nearby = [_nudged(x, inputs[0].dtype, generator) for x in (*inputs[:3], options.get("dout"))]
        bounds = _errors(
            {x: results[x] for x in unlucky}, (*nearby[:3], *inputs[3:]), rows, options | {"dout": nearby[3]}
        )
        for name, bound in bounds.items():
            e = found[name]
            found[name] = Error(
                e.largest, max(e.largest_allowed, bound.largest_allowed), e.rms, max(e.rms_allowed, bound.rms_allowed)
            )
    return found


def _rests_on_few(error: Error, result: Tensor) -> bool:
    """A result is a small sample if it has few numbers, or if a few of them carry its error."""
    return result.numel() * error.rms_allowed**2 <= _FEW * error.largest_allowed**2


def _nudged(x: Tensor | None, dtype: torch.dtype, generator: torch.Generator) -> Any:
    """A few roundings of `dtype` away, so that each later rounding falls anew."""
    if x is None:
        return None
    noise = torch.randn(x.shape, dtype=torch.float64, device=x.device, generator=generator)
    return (x.detach() * (1 + max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) * noise)).to(x.dtype)


def _errors(
    results: Mapping[str, Tensor], inputs: Any, rows: slice | None, options: dict[str, Any]
) -> dict[str, Error]:
    dtype = inputs[0].dtype
    exact = reference(*inputs, rows=rows, **options)
    # In float64, plain PyTorch is the reference itself. Its error is estimated from float32's, and is once more in
    # every difference from it.
    plain_dtype = torch.float32 if dtype == torch.float64 else dtype
    plain = reference(*inputs, rows=rows, dtype=plain_dtype, **options)
    margin = 2 if dtype == plain_dtype else 3 * torch.finfo(dtype).eps / torch.finfo(plain_dtype).eps
    accumulator = torch.finfo(torch.promote_types(dtype, torch.float32))
    found = {}
    for name, result in results.items():
        if rows is not None:
            if name not in ("out", "lse", "dq"):
                raise ValueError(f"{name} depends on every query row, so it cannot be checked with rows={rows}")
            result = result[..., rows] if name == "lse" else result[..., rows, :, :]
        want = exact[name]
        if result.shape != want.shape:
            raise AssertionError(f"{name} has shape {list(result.shape)}, not {list(want.shape)}")
        size = want.abs().nan_to_num(posinf=0.0)
        if name == "lse":
            size = size.clamp(min=1)  # A relative error of the sum is an absolute error of its logarithm.
        elif f"{name}_terms" in exact:
            size = torch.maximum(size, exact[f"{name}_terms"].abs())
        stored = torch.finfo(result.dtype)
        eps = stored.eps if name == "lse" else max(stored.eps, torch.finfo(dtype).eps)
        floor = size * (eps / 2 + 8 * accumulator.eps) + max(stored.tiny * stored.eps, accumulator.tiny)
        ours = _norms(_difference(result, want))
        theirs = _norms(_difference(plain[name].to(result.dtype), want).nan_to_num(0.0, 0.0, 0.0))
        allowed = [margin * error + rounding for error, rounding in zip(theirs, _norms(floor), strict=True)]
        found[name] = Error(ours[0], allowed[0], ours[1], allowed[1])
    return found


@torch.inference_mode(False)
@torch.enable_grad()
def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    key_mask: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    rows: slice | None = None,
    dtype: torch.dtype = torch.float64,
) -> dict[str, Tensor]:
    """`out` and `lse`, and the gradients if `dout` is given, as float64 tensors.

    The options are those of `attention` and `attention_varlen`. `keep` is the dropout mask, `[B, Hq, Sq, Sk]` or
    `[Hq, total_q, total_k]`. Matrix products run in `dtype` and the softmax in at least float32, as in plain PyTorch.

    Each of dq, dk and dsinks is a difference that may cancel to nothing. The extra entries `dq_terms`, `dk_terms`
    and `dsinks_terms` give the size of what is subtracted, which is what rounding is relative to.
    """
    packed = cu_seqlens_q is not None
    if packed:
        q, k, v = q[None], k[None], v[None]
        dout, dlse, keep = (None if x is None else x[None] for x in (dout, dlse, keep))
    batch, tokens, heads, dim = q.shape
    device, slots = q.device, torch.arange(k.shape[1], device=q.device)
    chosen = torch.arange(tokens, device=device)[slice(None) if rows is None else rows].contiguous()
    sinks = torch.full((heads,), -torch.inf, device=device) if sinks is None else sinks
    offsets = torch.as_tensor(len(slots) - tokens if q_offset is None else q_offset, device=device).expand(batch)
    scale = dim**-0.5 if scale is None else scale

    shapes: dict[str, tuple[int, ...]] = {
        "out": (batch, len(chosen), heads, v.shape[-1]),
        "lse": (batch, heads, len(chosen)),
    }
    if dout is not None:
        for name, shape in (("dq", (batch, len(chosen), heads, dim)), ("dk", k.shape), ("dsinks", (heads,))):
            shapes[name] = shapes[f"{name}_terms"] = shape
        shapes["dv"] = v.shape
    found = {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}

    step = max(1, _SCORES_AT_ONCE // (heads * max(1, len(slots))))
    for b in range(batch):
        for start in range(0, len(chosen), step):
            part = slice(start, start + step)
            r = chosen[part]
            if cu_seqlens_q is not None and cu_seqlens_k is not None:
                cu_q, cu_k = cu_seqlens_q.long().clamp(0, tokens), cu_seqlens_k.long().clamp(0, len(slots))
                of_row, of_slot = torch.bucketize(r, cu_q, right=True), torch.bucketize(slots, cu_k, right=True)
                visible = (of_row[:, None] == of_slot) & (of_slot > 0) & (of_slot < len(cu_k))
                position = r + (cu_k - cu_q)[of_row.clamp(max=len(cu_q) - 1)]
            else:
                visible = torch.ones(len(r), len(slots), dtype=torch.bool, device=device)
                position = r + offsets[b]
            distance = position[:, None] - slots
            if causal:
                visible &= distance >= 0
            if window is not None:
                visible &= distance.abs() < window
            if key_mask is not None:
                visible &= key_mask[b]
            seen = slots[visible.any(0)]  # The other slots may hold NaN.

            wide = torch.promote_types(dtype, torch.float32)
            leaves = [x.detach().to(dtype) for x in (q[b, r], k[b, seen], v[b, seen])]
            leaves.append(sinks.detach().to(wide)[:, None].repeat(1, len(r)))
            q_, k_, v_, sinks_ = (x.requires_grad_(dout is not None) for x in leaves)
            weights = None if keep is None else keep[b][:, r][:, :, seen].to(wide) / (1 - dropout_p)
            with torch.autocast(device.type, enabled=False):
                out, lse = _formula(q_, k_, v_, sinks_, visible[:, seen], scale, softcap, weights)
                found["out"][b, part], found["lse"][b, :, part] = out.detach(), lse.detach()
                if dout is None:
                    continue
                upstream = dout[b, r].to(dtype), torch.zeros_like(lse) if dlse is None else dlse[b][:, r].to(wide)
                dq, dk, dv, dsinks = torch.autograd.grad((out, lse), leaves, upstream, retain_graph=True)
                delta_size = (out.detach() * upstream[0]).to(wide).norm(dim=-1).T + upstream[1].abs()
                dq_terms, dk_terms, dsinks_terms = torch.autograd.grad(lse, (q_, k_, sinks_), delta_size)
            found["dq"][b, part], found["dq_terms"][b, part] = dq, dq_terms
            for name, gradient in (("dk", dk), ("dk_terms", dk_terms), ("dv", dv)):
                found[name][b, seen] += gradient
            found["dsinks"] += dsinks.sum(1)
            found["dsinks_terms"] = found["dsinks_terms"].hypot(dsinks_terms.double().norm(dim=1))
    return {name: x[0] if packed and x.ndim > 1 else x for name, x in found.items()}


def _formula(
    q: Tensor,  # [rows, Hq, D]
    k: Tensor,  # [keys, Hkv, D]
    v: Tensor,
    sinks: Tensor,  # [Hq, rows]
    visible: Tensor,  # [rows, keys]
    scale: float,
    softcap: float | None,
    dropout: Tensor | None,  # [Hq, rows, keys]
) -> tuple[Tensor, Tensor]:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k).to(sinks.dtype) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    logits = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks[..., None]], dim=-1)
    nothing = logits.isneginf().all(-1)
    lse = logits.masked_fill(nothing[..., None], 0).logsumexp(-1)
    weights = torch.exp(logits[..., :-1] - lse[..., None])
    if dropout is not None:
        weights = weights * dropout
    return torch.einsum("hij,jhd->ihd", weights.to(v.dtype), v), lse.masked_fill(nothing, -torch.inf)


def _difference(result: Tensor, want: Tensor) -> Tensor:
    """Equal infinities differ by 0."""
    result = result.detach().double()
    return torch.where(result == want, 0, result - want)


def _norms(x: Tensor) -> tuple[float, float]:
    """The largest magnitude and the root mean square."""
    if x.numel() == 0:
        return 0.0, 0.0
    return x.abs().max().item(), x.square().mean().sqrt().item()
