"""One forward or training step against stock eager."""

import pytest
import torch
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from granite_swa_kernels import hf

from .tiny import DEVICE, PADDING, assert_same, assert_same_step, by_name, gradients, tokens, twins


@pytest.mark.parametrize("switch", [hf.enable, by_name])
@pytest.mark.parametrize("padding", PADDING)
def test_training_step(padding, switch):
    ours, stock = twins(switch=switch)
    assert_same_step(ours.train(), stock.train(), tokens(), attention_mask=PADDING[padding])
    assert all(layer.self_attn.sinks.grad.all() for layer in ours.model.layers)


def test_multipliers_biases_and_layers_without_rope():
    ours, stock = twins(
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        layer_rope_theta=[100.0, 0, 10000.0],
        attention_multiplier=1 / 64,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        logits_scaling=2.0,
        attention_bias=True,
    )
    assert_same_step(ours, stock, tokens())


def test_inputs_embeds_and_positional_arguments():
    ours, stock = twins()
    ids, mask = tokens(), PADDING["left"]
    expected = stock.model(ids, mask).last_hidden_state
    assert_same(ours.model(ids, mask).last_hidden_state, expected)
    assert_same(ours.model(inputs_embeds=ours.model.embed_tokens(ids), attention_mask=mask).last_hidden_state, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, stock = twins()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(ours.train(), stock.train(), tokens(), attention_mask=PADDING["right"])


@pytest.mark.parametrize("padding", ["none", "holes"])
def test_bidirectional(padding):
    ours, stock = twins()
    assert_same_step(ours, stock, tokens(), attention_mask=PADDING[padding], is_causal=False, use_cache=False)


def test_autocast_is_as_accurate_as_stock_eager():
    ours, stock = twins()
    ids = tokens()

    def step(model, enabled):
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled):
            output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        return output.logits.float(), torch.cat([grad.flatten() for grad in gradients(model).values()])

    for actual, rounded, exact in zip(step(ours, True), step(stock, True), step(stock, False), strict=True):
        assert 0 < (actual - exact).norm() <= 2 * (rounded - exact).norm()


def test_dropout_follows_the_seed_and_only_in_training():
    ours, stock = twins(attention_dropout=0.5)
    ids = tokens()
    assert_same(ours(ids).logits, stock(ids).logits)

    def logits(seed):
        torch.manual_seed(seed)
        return ours.train()(ids).logits

    assert torch.equal(logits(1), logits(1))
    assert not torch.allclose(logits(1), logits(2), atol=1e-2)


@pytest.mark.parametrize("causal", [True, False])
def test_output_attentions_gives_eagers_weights(causal):
    ours, stock = twins()
    inputs = {"attention_mask": PADDING["holes"], "output_attentions": True, "is_causal": causal}
    actual, expected = ours(tokens(), **inputs), stock(tokens(), **inputs)
    assert len(actual.attentions) == 2
    assert_same(actual.attentions, expected.attentions)
    assert_same(actual.logits, expected.logits)


def test_a_4d_mask_replaces_causality_and_the_window():
    ours, stock = twins()
    ids = tokens()
    visible = (torch.rand(2, 1, 13, 13) < 0.5).to(DEVICE)
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    assert_same(ours(ids, attention_mask=visible).logits, stock(ids, attention_mask=additive).logits)
    by_type = {"full_attention": additive, "sliding_attention": torch.randn_like(additive)}
    assert_same_step(ours, stock, ids, attention_mask=by_type)


def test_masks_built_beforehand_move_between_devices_and_pass_through_the_builder():
    ours, stock = twins()
    ids, padding = tokens(), PADDING["holes"]
    embeds = ours.model.embed_tokens(ids)
    full = create_causal_mask(ours.config, embeds, padding, None)
    sliding = create_sliding_window_causal_mask(ours.config, embeds, padding, None)
    assert full.to("meta").key_mask.is_meta
    masks = {"full_attention": full.to("cpu").to(DEVICE), "sliding_attention": sliding}
    expected = stock(ids, attention_mask=padding, use_cache=True)
    assert_same(ours(ids, attention_mask=masks).logits, expected.logits)
    assert create_causal_mask(ours.config, embeds, full, expected[1]) is full


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no distributed package")
def test_sinks_sharded_by_tensor_parallelism():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ours, stock = twins()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh(DEVICE.type, (2,))
        attention = ours.model.layers[1].self_attn
        attention.sinks = torch.nn.Parameter(DTensor.from_local(attention.sinks.detach(), mesh, [Shard(0)]))
        assert attention.sinks.shape == (20,)  # this rank's 10 heads are half of the layer's
        for model in (ours, stock):
            model(tokens(), labels=tokens()).loss.backward()
        assert_same(attention.sinks.grad.to_local(), stock.model.layers[1].self_attn.sinks.grad)
    finally:
        torch.distributed.destroy_process_group()
