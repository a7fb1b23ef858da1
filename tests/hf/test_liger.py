"""`enable(model, liger=True)`, on Liger's own compiled kernels."""

import copy
import inspect
import pickle

import pytest
import torch

from granite_swa_kernels import GraniteSWAForCausalLM, hf
from granite_swa_kernels.backends import device

from .test_packing import POSITIONS
from .tiny import DEVICE, assert_same, gradients, stock_model, tokens

pytest.importorskip("liger_kernel")


@pytest.fixture
def models(kernels, runner, monkeypatch):
    """One with Liger and one without. Only Liger's kernels take the simulator for a GPU."""
    if runner == "interpreter":
        pytest.skip("needs compiled kernels")
    plain = hf.enable(stock_model(logits_scaling=3.0)).train()
    ours = hf.enable(copy.deepcopy(plain), liger=True)
    monkeypatch.setattr(hf.liger, "device", type("AsOnAGpu", (), {"on_gpu": staticmethod(lambda x: True)}))
    return ours, plain


def labels():
    return tokens().masked_fill(torch.arange(13, device=DEVICE) % 4 == 1, -100)


@pytest.mark.parametrize("case", ["mean", "num_items_in_batch", "packed", "shift_labels"])
def test_loss_and_gradients_are_those_without_it(case, models, kernels):
    options = {
        "mean": {},
        "num_items_in_batch": {"num_items_in_batch": torch.tensor(57)},
        "packed": {"position_ids": POSITIONS, "num_items_in_batch": 9},
        "shift_labels": {"shift_labels": labels().flip(1), "ignore_index": -100},
    }[case]
    ours, plain = (model(tokens(), labels=labels(), **options) for model in models)
    for output in (ours, plain):
        (3 * output.loss).backward()
    assert ours.logits is None
    assert_same(ours.loss, plain.loss)
    assert_same(*map(gradients, models))
    assert kernels is None or {"liger_cross_entropy_kernel", "_swiglu_backward_kernel"} <= {
        x.name for x in kernels.launches
    }


@pytest.mark.parametrize("fused_loss", [True, False])
def test_a_second_backward_pass_is_refused(fused_loss, models):
    loss = models[0](tokens(), labels=labels()).loss if fused_loss else models[0](tokens()).logits.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


def test_a_head_that_trains_alone(models):
    for model in models:
        model.model.requires_grad_(False)
        model(tokens(), labels=labels(), return_dict=False)[0].backward()
    assert_same(*(model.lm_head.weight.grad for model in models))


def test_evaluation_and_a_hooked_head_keep_their_logits(models):
    ours, plain = models
    for model in models:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    assert_same(*(model(tokens(), labels=labels()).logits for model in models))
    ours.lm_head._forward_hooks.clear(), plain.lm_head._forward_hooks.clear()
    assert_same(*(model.eval()(tokens(), labels=labels()).logits for model in models))


def test_it_stays_the_same_model_to_everything_else(tmp_path):
    stock = stock_model()
    stock.save_pretrained(tmp_path)
    for model in (copy.deepcopy(stock), GraniteSWAForCausalLM.from_pretrained(tmp_path).to(DEVICE)):
        model = pickle.loads(pickle.dumps(hf.enable(hf.enable(model, liger=True), liger=True)))
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)
        model.save_pretrained(tmp_path)
        assert model.config.architectures == ["GraniteSWAForCausalLM"]
        assert torch.equal(*(x.generate(tokens(), max_new_tokens=3, do_sample=False) for x in (model, stock)))
        assert (model.train()(tokens(), labels=labels()).logits is None) == device.on_gpu(tokens())


def test_another_model_is_refused_before_it_changes():
    model = stock_model("qwen3")
    with pytest.raises(NotImplementedError, match="not Qwen3ForCausalLM"):
        hf.enable(model, liger=True)
    assert model.config._attn_implementation == "eager"
