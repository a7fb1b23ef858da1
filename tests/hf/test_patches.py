"""A fused path runs only where it computes what the modules would."""

import ast
import hashlib
import inspect
import textwrap

import pytest
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.granite_swa import modeling_granite_swa as granite

from granite_swa_kernels import hf
from granite_swa_kernels.hf.attention import modules
from granite_swa_kernels.hf.generation import fused_step
from granite_swa_kernels.hf.patches import Originals

from .test_fused_step import FUSED, assert_within_twice_stocks_error, rounded
from .test_other_models import EXPERTS
from .test_replay import generate as generate_long
from .test_rope import rotations
from .tiny import (
    CACHE,
    DEVICE,
    PADDING,
    assert_same,
    assert_same_generation,
    assert_same_step,
    generate,
    stock_model,
    tokens,
    twins,
)


def halved(function):
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    patched.__wrapped__, patched.__module__ = function, function.__module__
    return patched


PATCHES = {
    "attention": ("granite_swa", granite.GraniteSWAAttention, "forward"),
    "norm": ("granite_swa", granite.GraniteSWARMSNorm, "forward"),
    "layer": ("granite_swa", granite.GraniteSWADecoderLayer, "forward"),
    "mlp": ("granite_swa", granite.GraniteSWAMLP, "forward"),
    "rotate_half": ("granite_swa", granite, "rotate_half"),
    "rope": ("gpt_oss", gpt_oss, "apply_rotary_pos_emb"),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_gives_the_patched_result(name, when, monkeypatch):
    (model_type, owner, attribute), ids = PATCHES[name], tokens()
    ours, stock = twins(model_type, switch=hf.enable if when == "after" else lambda model: model, **EXPERTS)
    unpatched = stock(ids).logits
    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, halved(getattr(owner, attribute)))
        ours = ours if when == "after" else hf.enable(ours)
        assert (stock(ids).logits - unpatched).abs().max() > 0.01
        assert_same_step(ours, stock, ids)
        assert_same_generation(generate(ours, ids), generate(stock, ids))
    assert len(rotations(ours)) == 4


def test_a_patch_of_attention_gets_the_keywords_that_transformers_passes(monkeypatch):
    def patched(self, forward=granite.GraniteSWAAttention.forward, **given):
        return forward(self, **given | {"hidden_states": given["hidden_states"] / 2})

    monkeypatch.setattr(granite.GraniteSWAAttention, "forward", patched)
    assert_same_generation(*(generate(model, tokens()) for model in twins()))


def test_a_patch_that_runs_eager_attention_gets_its_mask_and_is_told_so(said, monkeypatch):
    def patched(self, forward=granite.GraniteSWAAttention.forward, **given):
        with monkeypatch.context() as patch:
            patch.setattr(self.config, "_attn_implementation_internal", "eager")
            return forward(self, **given)

    monkeypatch.setattr(granite.GraniteSWAAttention, "forward", patched)
    (ours, stock), positions = twins(), torch.arange(13, device=DEVICE)[None] % 5
    assert_same_generation(*(generate(model, tokens(), attention_mask=PADDING["holes"]) for model in (ours, stock)))
    assert_same_step(ours, stock, tokens(), position_ids=positions, use_cache=False)
    assert sum("runs eager attention in place of the kernels" in line for line in said) == 1


@pytest.mark.parametrize("owner", [DynamicCache, DynamicLayer])
@torch.no_grad()
def test_a_patch_of_the_caches_update_sees_every_token(owner, monkeypatch):
    (ours, stock), ids = twins(), tokens()
    monkeypatch.setattr(owner, "update", halved(owner.update))
    assert_same_generation(generate_long(ours), generate_long(stock))
    assert_same(*(x(ids[:, :1], **{CACHE: getattr(x(ids), CACHE)}).logits for x in (ours, stock)))


def test_a_patch_from_before_the_import_is_found_even_if_it_is_transformers_own(monkeypatch):
    place = granite, "rotate_half"
    assert Originals(place).intact()
    for patch in (halved(granite.rotate_half), modeling_cohere.rotate_half):
        monkeypatch.setattr(*place, patch)
        assert not Originals(place).intact()


@torch.no_grad()
def test_a_compiled_model_follows_a_later_patch(monkeypatch):
    ours, stock = twins()
    ours.compile(backend="eager", fullgraph=True)
    ours(tokens(), use_cache=False)
    monkeypatch.setattr(granite, "rotate_half", modeling_cohere.rotate_half)
    assert_same(ours(tokens(), use_cache=False).logits, stock(tokens()).logits)


def test_a_wrapper_around_the_registered_function_sees_every_layer(monkeypatch):
    ours, stock = twins()
    for layer in stock.model.layers:
        layer.self_attn.o_proj.weight.data /= 2
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, hf.NAME, halved(ALL_ATTENTION_FUNCTIONS[hf.NAME]))
    assert_same_generation(generate(ours, tokens()), generate(stock, tokens()))


def test_a_modules_own_forward_stays_beneath_a_device_maps_hook():
    hooks = pytest.importorskip("accelerate.hooks")
    ours, stock = stock_model(), stock_model()
    for model in (ours, stock):
        model.model.norm.forward = halved(model.model.norm.forward)
        hooks.add_hook_to_module(model.model.norm, hooks.ModelHook())
    assert_same(hf.enable(ours)(tokens()).logits, stock(tokens()).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "norm", "mlp", "rotate_half"])
def test_generate_follows_a_patch_and_says_what_it_costs(name, graphs, said, monkeypatch):
    (ours, stock), (_, owner, attribute) = rounded(torch.bfloat16), PATCHES[name]
    monkeypatch.setattr(owner, attribute, halved(getattr(owner, attribute)))
    assert_within_twice_stocks_error(generate_long(ours, tokens(1)), stock)
    assert (graphs.captures, len(said), hf.decode_path(ours) == FUSED) == (0, 1, False)
    assert "GraniteSWA" in said[0]


# Digests of the code that the fused modules, the fused step and Liger's paths mirror, in transformers 5.17 and 5.27.
MIRRORED = (*modules.MIRRORED.values(), fused_step.MIRRORED)
KNOWN = {
    "GptOssAttention.forward": ("9e5cef6d", "a963a534"),
    "GptOssRMSNorm.forward": ("9f3bcf2f",),
    "GraniteMoeSWAAttention.forward": ("9897b72d", "c6e0d028"),
    "GraniteMoeSWARMSNorm.forward": ("95bb9c24",),
    "GraniteSWAAttention.forward": ("9897b72d", "c6e0d028"),
    "GraniteSWADecoderLayer.forward": ("85b5958a", "3cd9d360"),
    "GraniteSWAForCausalLM.forward": ("8885ca60", "391400a9"),
    "GraniteSWAMLP.forward": ("90d34514",),
    "GraniteSWAModel.forward": ("8132ec02", "265f4219"),
    "GraniteSWARMSNorm.forward": ("95bb9c24",),
    "SiLUActivation.forward": ("b6c60012",),
    "modeling_gpt_oss._apply_rotary_emb": ("8c94be96",),
    "modeling_gpt_oss.apply_rotary_pos_emb": ("68a8a9ed",),
    "modeling_granite_swa.apply_rotary_pos_emb": ("4cfcee30",),
    "modeling_granite_swa.rotate_half": ("83d820d2",),
    "modeling_granitemoe_swa.apply_rotary_pos_emb": ("4cfcee30",),
    "modeling_granitemoe_swa.rotate_half": ("83d820d2",),
}


def digest(owner, name):
    """Of the function's statements, without its docstring and its layout."""
    source = textwrap.dedent(inspect.getsource(owner))
    function = next(x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef) and x.name == name)
    body = (ast.get_source_segment(source, x) for x in function.body[ast.get_docstring(function) is not None :])
    return hashlib.sha256("".join("".join(body).split()).encode()).hexdigest()[:8]


def digests():
    places = {(x, name) for originals in MIRRORED for x, name, _ in originals._places if "torch.nn" not in repr(x)}
    return {f"{x.__name__.split('.')[-1]}.{name}": digest(x, name) for x, name in places}


def test_transformers_has_not_changed_a_forward_that_is_mirrored():
    """If this fails, compare that function with its mirror. Change the mirror if it must, then add the digest."""
    assert all(originals.intact() for originals in MIRRORED)
    assert {name: x for name, x in digests().items() if x not in KNOWN.get(name, ())} == {}
