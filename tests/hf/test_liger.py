"""`enable(model, liger=True)`, on Liger's own compiled kernels."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from transformers.models.granite_swa import modeling_granite_swa as stock_code

from granite_swa_kernels import GraniteSWAForCausalLM, hf

from .test_packing import POSITIONS
from .tiny import DEVICE, assert_same, gradients, stock_model, tokens

pytest.importorskip("liger_kernel")


@pytest.fixture
def models():
    """One with Liger and one without."""
    plain = hf.enable(stock_model(logits_scaling=3.0)).train()
    return hf.enable(copy.deepcopy(plain), liger=True), plain


def labels():
    return tokens().masked_fill(torch.arange(13, device=DEVICE) % 4 == 1, -100)


def assert_same_step(models, extra=lambda model: 0, **options):
    """Returns the output of the model with Liger."""
    outputs = [model(tokens(), labels=labels(), **options) for model in models]
    for model, output in zip(models, outputs, strict=True):
        (3 * output.loss + extra(model)).backward()
    assert_same(*(output.loss for output in outputs))
    assert_same(*map(gradients, models))
    return outputs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [pytest.param("mean", marks=pytest.mark.core), "packed", "shift_labels"])
def test_loss_and_gradients_are_those_without_it(case, models, recorded):
    options = {
        "mean": {},
        "packed": {"position_ids": POSITIONS, "num_items_in_batch": 9},
        "shift_labels": {"shift_labels": labels().flip(1), "num_items_in_batch": torch.tensor(57)},
    }[case]
    assert assert_same_step(models, **options).logits is None
    if recorded is not None:
        assert {"liger_cross_entropy_kernel", "_swiglu_backward_kernel"} <= {x.name for x in recorded.launches}


@pytest.mark.gpu
@pytest.mark.parametrize("fused_loss", [True, False])
def test_a_second_backward_pass_is_refused(fused_loss, models):
    models[0].model.requires_grad_(not fused_loss)
    loss = models[0](tokens(), labels=labels()).loss if fused_loss else models[0](tokens()).logits.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", ["model", "lm_head"])
def test_a_frozen_body_or_head(frozen, models):
    for model in models:
        model.get_submodule(frozen).requires_grad_(False)
    assert assert_same_step(models).logits is None
    assert len(models[0](tokens(), labels=labels(), return_dict=False)[0].shape) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["activation", "its hook", "the class", "head", "evaluation"])
def test_other_peoples_changes_count(change, models, monkeypatch):
    if change == "the class":
        monkeypatch.setattr(stock_code.GraniteSWAMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    for model in models:
        mlp = model.model.layers[0].mlp
        if change == "activation":
            mlp.act_fn = nn.ReLU()
        elif change == "evaluation":
            model.eval()
        elif change != "the class":
            (model.lm_head if change == "head" else mlp.act_fn).register_forward_hook(lambda module, x, out: 2 * out)
    assert (assert_same_step(models).logits is not None) == (change in ("head", "evaluation"))


@pytest.mark.gpu
@pytest.mark.parametrize("projection", ["gate_proj", "up_proj"])
def test_an_output_that_a_hook_keeps_is_not_overwritten(projection, models):
    extra = {}
    for model in models:
        model.model.layers[1].mlp.get_submodule(projection).register_forward_hook(
            lambda module, x, out, model=model: extra.update({model: out.square().mean()})
        )
    assert_same_step(models, extra.get)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_float16_gradients_do_not_overflow(autocast):
    """Summed over these equal labels, the head's gradient is beyond float16."""
    plain = stock_model(num_hidden_layers=0, layer_types=[]).to(torch.float32 if autocast else torch.float16).train()
    nn.init.constant_(plain.model.norm.weight, 20)
    models, ids = (hf.enable(copy.deepcopy(plain), liger=True), hf.enable(plain)), tokens(1, 1).expand(1, 4096)
    for model in models:
        with torch.autocast("cuda", torch.float16, enabled=autocast):
            model(ids, labels=ids, use_cache=False).loss.backward()
    assert 17 < plain.lm_head.weight.grad.abs().max() < 100
    assert_same(*(model.lm_head.weight.grad for model in models))


@pytest.mark.gpu
def test_bfloat16_autocast_is_as_accurate_as_without_it():
    exact = stock_model(num_hidden_layers=0, layer_types=[]).train()
    models = hf.enable(copy.deepcopy(exact), liger=True), copy.deepcopy(exact), exact
    for model in models:
        with torch.autocast("cuda", torch.bfloat16, enabled=model is not exact):
            model(tokens(), labels=labels(), use_cache=False).loss.backward()
    for name, expected in gradients(exact).items():
        ours, plain = ((gradients(model)[name] - expected).norm() for model in models[:2])
        assert ours < 2 * plain


@pytest.mark.gpu
def test_a_compiled_model_runs_its_own_ops_in_one_graph(models):
    models[0].compile(fullgraph=True, backend="aot_eager")
    assert assert_same_step(models, use_cache=False).logits is not None


def test_it_stays_the_same_model_to_everything_else(tmp_path):
    stock = stock_model()
    stock.save_pretrained(tmp_path)
    for model in (copy.deepcopy(stock), GraniteSWAForCausalLM.from_pretrained(tmp_path).to(DEVICE)):
        model = pickle.loads(pickle.dumps(hf.enable(hf.enable(model, liger=True), liger=True)))
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)
        model.save_pretrained(tmp_path)
        assert model.config.architectures == ["GraniteSWAForCausalLM"]
        assert torch.equal(*(x.generate(tokens(), max_new_tokens=3, do_sample=False) for x in (model, stock)))
        assert (model.train()(tokens(), labels=labels()).logits is None) == tokens().is_cuda


def test_another_model_is_refused_before_it_changes():
    model = stock_model("qwen3")
    with pytest.raises(NotImplementedError, match="not Qwen3ForCausalLM"):
        hf.enable(model, liger=True)
    assert model.config._attn_implementation == "eager"
