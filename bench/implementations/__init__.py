"""Everything that can be measured. To add a peer, write its builder and list it here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from granite_swa_kernels.backends import registry

from ..cases import Case, Unsupported
from . import cudnn_graphs, flex, libraries
from .fold import Attend


@dataclass(frozen=True)
class Implementation:
    name: str
    role: str  # "ours"; "peer", which computes the same function; or "bare", a peer's kernel without sinks
    build: Callable[[Case], Attend]  # Does what a model would do once for all its layers, such as making masks.
    devices: tuple[str, ...] = ("cuda",)  # Where it is picked without being named.
    compiles: bool = True
    backward: bool = True
    decodes: bool = False  # Whether it takes one query against longer keys.


def _with_bare(peer: Implementation) -> tuple[Implementation, Implementation]:
    """The peer, and its kernel alone. The builder takes `sinks=False` for that."""
    return peer, replace(peer, name=f"{peer.name}-bare", role="bare", build=partial(peer.build, sinks=False))  # type: ignore[call-arg]


def _on_pages(case: Case, sinks: bool = True) -> Attend:
    raise Unsupported("it is measured only in the serving rows")


def _ours(backend: str, devices: tuple[str, ...]) -> Implementation:
    return Implementation(backend, "ours", partial(libraries.ours, backend=backend), devices, decodes=True)


IMPLEMENTATIONS = {
    implementation.name: implementation
    for implementation in (
        _ours("auto", ("cpu", "cuda")),
        *(_ours(backend, () if backend == "eager" else ("cuda",)) for backend in registry.BACKENDS),
        _ours("cuda", ()),  # for the decode rows
        Implementation("invariant", "ours", partial(libraries.ours, backend="triton", batch_invariant=True), ()),
        Implementation("flash-api", "ours", libraries.our_flash_api, (), decodes=True),
        # These differ from `auto` in how a whole model is set up.
        *(replace(_ours("auto", ()), name=name) for name in ("by-name", "static-cache", "no-replay")),
        replace(_ours("auto", ()), name="compiled", compiles=False),
        *_with_bare(Implementation("cudnn", "peer", cudnn_graphs.build)),
        *_with_bare(Implementation("torch-cudnn", "peer", libraries.torch_cudnn)),
        *_with_bare(Implementation("torch-flash", "peer", libraries.torch_flash, decodes=True)),
        *_with_bare(Implementation("torch-cpu", "peer", libraries.torch_cpu, ("cpu",), compiles=False)),
        Implementation("sdpa", "bare", libraries.sdpa, ("cpu", "cuda"), compiles=False),
        *_with_bare(Implementation("flex", "peer", flex.build)),
        # Autotuning needs the device to itself, so this one is not compiled ahead.
        Implementation("flex-tuned", "peer", partial(flex.build, tuned=True), (), compiles=False),
        Implementation("transformers-flex", "peer", flex.as_transformers_calls_it, ()),
        *_with_bare(Implementation("fa2", "peer", partial(libraries.flash_attn, module="flash_attn"), decodes=True)),
        *_with_bare(Implementation("fa3", "peer", partial(libraries.flash_attn, module="flash_attn_interface"))),
        *_with_bare(Implementation("fa3-fwd", "peer", libraries.fa3_fwd, backward=False)),
        Implementation("fa4", "peer", libraries.fa4, decodes=True),
        *_with_bare(Implementation("vllm-fa3", "peer", _on_pages, (), compiles=False)),
        *(Implementation(name, "peer", _on_pages, (), compiles=False) for name in ("vllm-triton", "vllm-unsplit")),
        Implementation("fla", "peer", libraries.fla),
        Implementation("transformers", "peer", libraries.transformers, ("cpu", "cuda"), compiles=False, decodes=True),
    )
}
