"""An adapter's sinks on real ranks, against the same model in one process."""

import os
import types
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from transformers.distributed import DistributedConfig

from granite_swa_kernels import hf
from tests.hf.test_adapters import adapted, disabled, learning_sinks, logits, trained, without_this_package
from tests.hf.tiny import assert_same, stock_model, tokens

from . import ranks

peft = pytest.importorskip("peft")


def fresh(seed=0):
    return hf.train_sinks(adapted(hf.enable(stock_model(seed=seed))))


def sharded(model):
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    return fully_shard(model)


def _fsdp2(folder):
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import fsdp_utils

    first, base, expected = dist.get_rank() == 0, logits(stock_model()), logits(trained(fresh()))
    os.environ["LOCAL_WORLD_SIZE"] = "2"  # or accelerate looks for other machines
    state = PartialState(cpu=True)
    accelerator = types.SimpleNamespace(
        is_main_process=first,
        is_fsdp2=True,
        **{name: getattr(state, name) for name in ("device", "process_index", "num_processes", "wait_for_everyone")},
    )

    # As in accelerate's `cpu_ram_efficient_loading`, only the first rank has the weights.
    model = fresh(seed=dist.get_rank())
    weights = model.state_dict()
    buffers = {x: dict(x.named_buffers(recurse=False)) for x in model.modules()}
    fsdp_utils.fsdp2_load_full_state_dict(accelerator, sharded(model.to("meta")), weights)
    for module, own in buffers.items():
        module._buffers.update(own)
    assert_same(disabled(model), base)
    assert_same(logits(trained(model)), expected)
    assert_same(disabled(model), base)

    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    assert bool(whole) == first
    with CommDebugMode() as collectives:
        model.save_pretrained(folder / "gathered", state_dict=whole, is_main_process=first)
    assert collectives.get_total_counts() == 0
    model.save_pretrained(folder / "sharded", is_main_process=first)
    dist.barrier()
    for name in ("gathered", "sharded"):
        assert_same(without_this_package(folder / name), expected)

    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        plugin, resumed = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind), sharded(fresh())
        fsdp_utils.save_fsdp_model(plugin, accelerator, model, folder / kind, adapter_only=True)
        fsdp_utils.load_fsdp_model(plugin, accelerator, resumed, folder / kind, adapter_only=True)
        assert_same(logits(resumed), expected)
        assert_same(disabled(resumed), base)
    (resumed := sharded(fresh())).load_adapter(folder / "gathered", "default")
    assert_same(logits(resumed), expected)


def _tensor_parallel(folder):
    def load():
        config = DistributedConfig(tp_size=2)
        return hf.enable(transformers.AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=config))

    model = peft.PeftModel.from_pretrained(load(), folder / "adapter", is_trainable=True)
    alone = peft.PeftModel.from_pretrained(hf.enable(stock_model(vocab_size=98)), folder / "adapter", is_trainable=True)
    assert_same(disabled(model), disabled(alone))
    for x in (model, alone):
        x(tokens(), labels=tokens()).loss.backward()
    assert_same([x.grad.full_tensor() for x in learning_sinks(model)], [x.grad for x in learning_sinks(alone)])


def _both(folder):
    _fsdp2(Path(folder))
    _tensor_parallel(Path(folder))


def test_they_are_trained_saved_and_resumed_on_two_ranks(tmp_path):
    stock_model(vocab_size=98).save_pretrained(tmp_path / "base")
    trained(fresh()).save_pretrained(tmp_path / "adapter")
    ranks.run(2, _both, str(tmp_path))
