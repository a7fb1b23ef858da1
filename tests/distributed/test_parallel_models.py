"""Context parallelism, tensor parallelism and FSDP2 on whole models, against the same model in one process."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from granite_swa_kernels import GraniteSWAForCausalLM, hf
from tests.hf.tiny import PADDING, assert_same, gradients, rows, stock_model, tokens, twins

from . import ranks

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def mean_gradients(model):
    """What DDP would leave."""
    found = {name: x for name, x in gradients(model).items() if x is not None}
    flat = torch.cat([x.flatten() for x in found.values()]) / dist.get_world_size()
    dist.all_reduce(flat)
    means = flat.split([x.numel() for x in found.values()])
    return {name: mean.view_as(x) for (name, x), mean in zip(found.items(), means, strict=True)}


def whole_gradients(model):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients(model).items()}


def step(model, *args, **inputs):
    model.zero_grad()
    output = model(*args, **inputs)
    output.loss.backward()
    return output


def assert_same_step(ours, reference, *args, **inputs):
    output, expected = step(ours, *args, **inputs), step(reference, *args, **inputs)
    assert_same(output.loss, expected.loss)
    assert len(set(ranks.gathered(output.loss.item()))) == 1
    assert_same(output.logits, ours.sharding.select(expected.logits, dist.get_rank()))
    assert_same(mean_gradients(ours), {name: x for name, x in gradients(reference).items() if x is not None})


def batches():
    ids = tokens()
    prompt = torch.arange(13) < 8  # Some ranks have no label at all.
    restarts, jumps = rows("0123401234567", "0120123456012"), rows("0123567012789")
    cu = torch.tensor([0, 2, 2, 11, 20, 26], dtype=torch.int32)
    # Stock eager is the reference wherever it keeps documents apart.
    by_eager = [
        {},
        {"labels": ids.masked_fill(prompt, -100)},
        {"num_items_in_batch": 100},
        {"shift_labels": ids.flip(1)},
        {"position_ids": torch.arange(5, 18)[None]},
        {"position_ids": restarts, "use_cache": False},
        {"position_ids": jumps, "use_cache": False},
        *({"attention_mask": PADDING[kind]} for kind in ("ones", "right")),
    ]
    by_fused = [
        {"position_ids": restarts},
        {"position_ids": jumps},
        {"position_ids": restarts, "attention_mask": PADDING["right"]},
        {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "max_length_q": 9, "max_length_k": 9},
        *({"attention_mask": PADDING[kind]} for kind in ("left", "holes")),
    ]
    fused, stock = twins()
    ours = copy.deepcopy(stock)
    for balanced in (True, False):
        hf.context_parallel(ours, balanced=balanced)
        for reference, cases in ((stock, by_eager), (fused, by_fused)):
            for inputs in cases:
                assert_same_step(ours, reference, ids, **{"labels": ids, **inputs})
        assert_same_step(ours, stock, ids[:, :4], labels=ids[:, :4])
        assert_same_step(ours, stock, ids, PADDING["right"], labels=ids)
        assert_same(ours(ids, labels=ids, return_dict=False)[0], stock(ids, labels=ids).loss)
        embeds = stock.get_input_embeddings()(ids).detach()
        assert_same_step(ours, stock, inputs_embeds=embeds, labels=ids)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_loss_and_gradients_are_those_of_one_process(size):
    ranks.run(size, batches)


def features():
    ids = tokens(2, 29)
    for model_type, changes in (
        ("granitemoe_swa", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("granite_swa", {"layer_rope_theta": [0, 1e4]}),
    ):
        assert_same_step(*twins(model_type, switch=hf.context_parallel, **changes), ids, labels=ids)

    for reentrant in (False, True):
        ours, stock = twins(switch=hf.context_parallel)
        ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_step(ours, stock, ids, labels=ids)

    ours, stock = twins(switch=hf.context_parallel)
    with (
        mock.patch.object(hf.attention.modules, "apply_rope", wraps=hf.attention.modules.apply_rope) as fused_rope,
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as comparisons,
    ):
        expected = step(ours, ids, labels=ids).loss
    assert (fused_rope.call_count, comparisons.call_count) == (2, 1)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(step(ours, ids, labels=ids).loss, expected, rtol=0.01, atol=0)

    step(stock, ids, labels=ids)
    for wrapped in (DistributedDataParallel(ours), hf.context_parallel(DistributedDataParallel(stock_model()))):
        assert step(wrapped, ids, labels=ids).logits.shape[1] in (14, 15)
        assert_same(gradients(wrapped.module), gradients(stock))

    ours.set_attn_implementation("granite_swa")
    assert torch.equal(ours.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))

    ours, stock = twins(auto=transformers.AutoModel, switch=hf.context_parallel)
    assert_same(ours(ids).last_hidden_state, ours.sharding.select(stock(ids).last_hidden_state, dist.get_rank()))


def test_other_models_checkpointing_autocast_and_ddp():
    ranks.run(2, features)


def lora():
    import peft

    config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    for refused in (
        peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3]),
        peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=3),
    ):
        with pytest.raises(NotImplementedError, match="whole sequence"):
            hf.context_parallel(peft.get_peft_model(stock_model(), refused))
    stock = peft.get_peft_model(stock_model(), config)
    assert_same_step(hf.context_parallel(copy.deepcopy(stock)), stock, tokens(), labels=tokens())


def test_lora():
    pytest.importorskip("peft")
    ranks.run(2, lora)


def refusals():
    ours, stock = twins(switch=hf.context_parallel)
    ids, odd = tokens(), dist.get_rank() == 1
    cu = torch.tensor([0, 5, 26])
    for changes, message in [
        ({"input_ids": ids[:, :12], "labels": ids[:, :12]}, r"input_ids: rank 0 has shape \[2, 13\]"),
        ({"input_ids": ids.flip(0)}, "agree on the batch's input_ids"),
        ({"labels": None}, "agree on the batch's labels"),
        ({"num_items_in_batch": 7}, "agree on the batch's num_items_in_batch"),
        ({"labels": ids[:, :5]}, "labels must have shape"),
        ({"input_ids": None}, "needs input_ids"),
        ({"input_ids": ids[:, :1], "labels": None}, "a token for each"),
        ({"attention_mask": torch.ones(2, 1, 13, 13)}, "attention_mask must have shape"),
        ({"cu_seq_lens_q": cu[:2]}, "cu_seqlens must rise"),
        ({"cu_seq_lens_q": cu, "cu_seq_lens_k": cu + 1}, "must be equal"),
        ({"use_cache": True}, "has no cache"),
        ({"logits_to_keep": 1}, "no logits_to_keep"),
        ({"output_attentions": True}, "output_attentions=True"),
        ({"output_router_logits": True}, "output_router_logits=True"),
        ({"is_causal": False}, "is_causal=False"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message):
            ours(**{"input_ids": ids, "labels": ids} | (changes if odd else {}))
    with pytest.raises(ValueError, match="agree on the model's sliding_window"):
        hf.context_parallel(stock_model(sliding_window=4 + odd))(ids)
    with pytest.raises(ValueError, match="agree on autocast"), torch.autocast("cpu", enabled=odd):
        ours(ids)
    with pytest.raises(NotImplementedError, match="To generate"):
        ours.generate(ids, max_new_tokens=2)
    with pytest.raises(RuntimeError, match="call the module that was given"):
        ours.model(ids)
    assert_same_step(ours, stock, ids, labels=ids)  # The group is still in step.
    assert_same(copy.deepcopy(hf.enable(ours))(ids).logits, stock(ids).logits)

    dynamic = stock_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    classifier = stock_model("gpt_oss", transformers.AutoModelForSequenceClassification, **EXPERTS)
    for model, message in ((dynamic, "dynamic RoPE"), (classifier, "causal language models"), (None, "needs a trans")):
        with pytest.raises((TypeError, NotImplementedError), match=message):
            hf.context_parallel(model)
    assert dynamic.config._attn_implementation == "eager"


def test_a_fault_on_one_rank_is_an_error_on_all():
    ranks.run(2, refusals)


def sharded(model, mesh, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    assert isinstance(model.model.layers[0].self_attn.sinks, DTensor)
    return model


def fsdp():
    """Each data-parallel group has its own rows. On 4 ranks the 10 sinks do not divide evenly."""
    size, ids = dist.get_world_size(), tokens(4, 19)
    flat = init_device_mesh("cpu", (size,))
    stock = stock_model()
    expected = step(stock, ids, labels=ids).loss
    for context in sorted({1, 2, size}):
        mesh = init_device_mesh("cpu", (size // context, context), mesh_dim_names=("data", "context"))
        own = ids.chunk(size // context)[mesh["data"].get_local_rank()]
        if context == 1:
            models = [sharded(hf.enable(stock_model()), flat)]
        else:  # Either call may come first.
            group = mesh["context"].get_group()
            models = [sharded(hf.context_parallel(stock_model(), group), mesh)]
            models += [hf.context_parallel(sharded(stock_model(), flat), group)]
            models[1].train().gradient_checkpointing_enable()
        for ours in models:
            loss = step(ours, own, labels=own).loss
            assert_same(sum(ranks.gathered(loss.detach())) / size, expected)
            assert_same(whole_gradients(ours), gradients(stock))

    ours = sharded(hf.context_parallel(stock_model()), flat, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    torch.testing.assert_close(step(ours, ids, labels=ids).loss, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_fsdp2_alone_and_with_context_parallelism(size):
    ranks.run(size, fsdp)


def tensor_parallel(folder):
    ids = tokens() % 96
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = step(stock, ids, labels=ids)
    plan = DistributedConfig(tp_size=dist.get_world_size())
    ours = GraniteSWAForCausalLM.from_pretrained(folder, distributed_config=plan)
    assert ours.model.layers[0].self_attn.sinks.to_local().shape == (8 // dist.get_world_size(),)
    with mock.patch.object(hf.attention.modules, "apply_rope", wraps=hf.attention.modules.apply_rope) as fused_rope:
        output = step(ours, ids, labels=ids)
    assert fused_rope.call_count == 2
    assert_same((output.loss, output.logits), (expected.loss, expected.logits))
    assert_same(whole_gradients(ours), gradients(stock))


@pytest.fixture
def checkpoint(tmp_path):
    pytest.importorskip("accelerate")
    stock_model(vocab_size=96, num_attention_heads=8, num_key_value_heads=4).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_tensor_parallelism_by_transformers_plan(size, checkpoint):
    ranks.run(size, tensor_parallel, checkpoint)


def documented(folder):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page.replace("ibm-granite/granite-swash-2b", folder), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {"model": stock_model(), "ids": tokens(), "device": torch.device("cpu")})


def test_the_examples_in_the_docs_run(checkpoint):
    ranks.run(4, documented, checkpoint)
