"""Sinks beside LoRA: an adapter owns its sinks, and the base model keeps its own until a merge."""

import copy
import pickle
import types

import pytest
import torch
import transformers

from granite_swa_kernels import GraniteSWAForCausalLM, hf

from .test_released import IDS, stored
from .tiny import DEVICE, assert_same, assert_same_generation, generate, stock_model, tokenizer, tokens

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:PEFT leaves", "error:The adapter", "error:Found .* adapter keys")
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
load_stock = transformers.AutoModelForCausalLM.from_pretrained


def lora(**options):
    return peft.LoraConfig(**LORA | options)


def adapted(model, name="default", **options):
    return peft.get_peft_model(model, lora(**options), name)


def learning(model):
    return [x for x in model.parameters() if x.requires_grad]


def learning_sinks(model):
    return [x for name, x in model.named_parameters() if name.endswith("sinks") and x.requires_grad]


def trained(model, rate=0.2):
    optimizer = torch.optim.Adam(learning(model), rate)
    for _ in range(2):
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def logits(model, **options):
    return model(tokens(), **options).logits


def disabled(model):
    with model.disable_adapter():
        return logits(model)


def without_this_package(folder):
    return logits(peft.PeftModel.from_pretrained(stock_model(), folder))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder and the logits of a base model, of two adapters with sinks, and of one without."""
    root, found = tmp_path_factory.mktemp("adapters"), {}
    stock_model().save_pretrained(root / "base")
    for name, rate in {"first": 0.2, "second": 0.5, "plain": 0.1}.items():
        model = adapted(load_stock(root / "base").to(DEVICE))
        trained(model if name == "plain" else hf.train_sinks(model), rate).save_pretrained(root / name)
        found[name] = logits(model)
    return root, found | {"base": logits(stock_model())}


@pytest.mark.parametrize(("name", "safe", "switch"), [("default", True, hf.enable), ("other", False, lambda x: x)])
def test_trained_sinks_survive_saving_and_merging_without_this_package(name, safe, switch, tmp_path):
    model, base = trained(hf.train_sinks(adapted(switch(stock_model()), name))), stock_model()
    for own, layer in zip(learning_sinks(model), base.model.layers, strict=True):
        assert (own - layer.self_attn.sinks).abs().min() > 0.01
    expected = logits(model)
    assert_same(disabled(model), logits(base))
    assert_same(logits(copy.deepcopy(model).unload()), logits(base))
    model = pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path, safe_serialization=safe)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / name.replace("default", ""))
    assert_same(logits(loaded), expected)
    assert_same(logits(loaded.merge_and_unload()), expected)

    merged = model.merge_and_unload()
    assert list(merged.state_dict()) == list(stock_model().state_dict())
    merged.save_pretrained(tmp_path / "merged")
    assert_same(logits(load_stock(tmp_path / "merged").to(DEVICE)), expected)
    second = trained(hf.train_sinks(adapted(merged)))
    assert_same(disabled(second), expected)


@pytest.mark.parametrize("kind", ["gpt_oss", "mimo_v2_flash"])
def test_other_models_train_them_as_their_own_attention_does(kind):
    experts = {"gpt_oss": "num_local_experts", "mimo_v2_flash": "n_routed_experts"}[kind]
    stock = stock_model(kind, num_key_value_heads=1, num_experts_per_tok=2, **{experts: 2})
    stock = hf.train_sinks(adapted(stock))
    ours = hf.enable(copy.deepcopy(stock))
    assert learning_sinks(ours)
    assert_same(*(torch.autograd.grad(x(tokens(), labels=tokens()).loss, learning(x)) for x in (ours, stock)))


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_each_loaded_adapter_has_its_own(low_cpu_mem_usage, saved, tmp_path):
    (root, expected), options = saved, {"low_cpu_mem_usage": low_cpu_mem_usage}
    model = peft.PeftModel.from_pretrained(hf.enable(stock_model()), root / "first", "first", **options)
    for name in ("second", "plain"):
        model.load_adapter(root / name, name, **options)
    assert not learning(model)
    assert_same(logits(model), expected["first"])
    assert_same(disabled(model), expected["base"])
    model.save_pretrained(tmp_path)
    for name in ("first", "plain", "second"):
        model.set_adapter(name)
        assert_same(logits(model), expected[name])
        assert_same(without_this_package(tmp_path / name), expected[name])
        assert any(key.endswith("sinks") for key in peft.load_peft_weights(tmp_path / name)) == (name != "plain")
    with pytest.warns(UserWarning, match="was active"):
        model.delete_adapter("second")
    assert_same(logits(model), expected["first"])
    assert_same(logits(model, adapter_names=["first", "first"]), expected["first"])
    assert_same(logits(copy.deepcopy(model).merge_and_unload(adapter_names=["plain"])), expected["plain"])
    (merged := copy.deepcopy(model)).merge_adapter()
    assert_same(logits(merged.unload()), expected["first"])
    with pytest.raises(KeyError, match="sinks"):
        pytest.importorskip("peft.utils.hotswap").hotswap_adapter(model, root / "second", "first")
    assert_same(logits(model), expected["first"])
    with pytest.raises(NotImplementedError, match="adapter_names"):
        logits(model, adapter_names=["first", "__base__"])


def test_weights_that_are_loaded_after_train_sinks(saved):
    root, expected = saved
    first = peft.PeftModel.from_pretrained(hf.enable(stock_model()), root / "first")
    for source, policy in ((first, "first"), (adapted(stock_model()), "base")):
        model = hf.train_sinks(adapted(hf.enable(stock_model(seed=1))))
        model.load_state_dict(source.state_dict())
        assert_same(logits(model), expected[policy])
        assert_same(disabled(model), expected["base"])


def test_trainer_saves_and_resumes_them(tmp_path):
    def train(**options):
        model = hf.train_sinks(adapted(hf.enable(stock_model())))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.2, report_to=[], disable_tqdm=True
        )
        data = [{"input_ids": x, "labels": x} for x in tokens().cpu()]
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        assert_same(disabled(model), logits(stock_model()))
        return learning_sinks(model)

    assert_same(train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))


def test_the_reference_of_trls_dpo_does_not_learn(saved, tmp_path):
    trl, datasets, (root, expected) = pytest.importorskip("trl"), pytest.importorskip("datasets"), saved
    model = peft.PeftModel.from_pretrained(hf.enable(stock_model()), root / "first", is_trainable=True)
    data = datasets.Dataset.from_list([{"prompt": "1 2 3", "chosen": " 4 5", "rejected": " 6 7"}])
    options = {"bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    config = trl.DPOConfig(tmp_path, max_steps=2, learning_rate=0.2, use_cpu=DEVICE.type == "cpu", **options)
    before = [x.detach().clone() for x in learning_sinks(model)]
    trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer(eos_token="96")).train()
    assert [torch.equal(*pair) for pair in zip(learning_sinks(model), before, strict=True)] == [False, False]
    model.eval().set_adapter("ref")
    assert_same(logits(model), expected["first"])


def test_trl_sends_vllm_the_adapters_sinks_under_the_checkpoints_names(saved):
    generation = pytest.importorskip("trl.generation.vllm_generation").VLLMGeneration
    sender = object.__new__(generation)
    sender.model = peft.PeftModel.from_pretrained(hf.enable(load_stock(saved[0] / "base")), saved[0] / "first")
    sender._dist = types.SimpleNamespace(is_fsdp=False, gather_params=lambda weights: torch.no_grad())
    (served := stock_model()).load_state_dict(dict(sender._iter_named_params()))
    assert_same(logits(served), saved[1]["first"])


def test_16_bit_sinks_train_and_reload_in_the_adapters_float32(tmp_path):
    model = hf.train_sinks(adapted(hf.enable(stock_model().bfloat16())))
    trained(model).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(hf.enable(stock_model().bfloat16()), tmp_path, is_trainable=True)
    assert [x.dtype for x in learning_sinks(loaded)] == [torch.float32] * 2
    assert all(map(torch.equal, learning_sinks(hf.train_sinks(loaded)), learning_sinks(model)))
    loaded.add_adapter("ref", loaded.peft_config["default"])
    assert {x.dtype for name, x in loaded.named_parameters() if ".ref." in name} == {torch.float32}
    assert {x.dtype for x in loaded.merge_and_unload().parameters()} == {torch.bfloat16}


def test_pissa_is_converted_with_its_sinks(tmp_path):
    model = hf.train_sinks(adapted(hf.enable(stock_model()), init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    expected = logits(trained(model))
    model.save_pretrained(tmp_path / "lora", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert torch.equal(logits(model), expected)
    assert len(learning_sinks(model)) == 2
    assert_same(without_this_package(tmp_path / "lora"), expected)


@pytest.mark.parametrize("switch", [hf.enable, lambda x: x])
def test_transformers_own_adapter_methods(switch, saved, tmp_path):
    root, expected = saved
    (model := switch(stock_model())).add_adapter(lora())
    own = logits(trained(hf.train_sinks(model)))
    assert len(learning_sinks(model)) == 2
    model.save_pretrained(tmp_path)
    assert_same(without_this_package(tmp_path), own)
    for name in ("second", "plain"):
        model.load_adapter(str(root / name), name)
        assert_same(logits(model), expected[name])
    model.set_adapter("default")
    model.disable_adapters()
    assert_same(logits(model), expected["base"])
    model.enable_adapters()
    assert_same(logits(model), own)
    model.delete_adapter(["second", "plain", "default"])
    assert_same(logits(model), expected["base"])
    assert isinstance(model.model.layers[0].self_attn.sinks, torch.nn.Parameter)


def test_the_wrappers_from_pretrained_keeps_the_base_beside_an_adapter(saved):
    root, expected = saved
    assert not learning(GraniteSWAForCausalLM.from_pretrained(root / "plain"))
    model = hf.train_sinks(GraniteSWAForCausalLM.from_pretrained(root / "first").to(DEVICE))
    assert_same(logits(model), expected["first"])
    model.disable_adapters()
    assert_same(logits(model), expected["base"])


@pytest.mark.parametrize("switch", [hf.enable, hf.train_sinks])
@pytest.mark.parametrize("load", [load_stock, lambda folder: peft.PeftModel.from_pretrained(stock_model(), folder)])
def test_an_adapter_that_was_loaded_first_keeps_its_sinks_and_refuses_the_lost_base(load, switch, saved, tmp_path):
    root, expected = saved
    switch(load(root / "plain"))
    model = switch(load(root / "first"))
    model.save_pretrained(tmp_path)
    assert_same(without_this_package(tmp_path), expected["first"])
    assert_same(logits(model), expected["first"])
    model.delete_adapter("default")
    with pytest.raises(RuntimeError, match="enable before you load"):
        model.get_decoder()(tokens())


def test_adapters_that_were_loaded_first_merge_but_give_neither_the_base_nor_each_others_sinks(saved):
    root, expected = saved
    model = hf.enable(peft.PeftModel.from_pretrained(stock_model(), root / "first"))
    with model.disable_adapter(), pytest.raises(RuntimeError, match="PEFT overwrote"):
        logits(model)
    with pytest.raises(RuntimeError, match="PEFT overwrote"):
        copy.deepcopy(model).unload()
    assert_same(logits(model.merge_and_unload()), expected["first"])
    model = peft.PeftModel.from_pretrained(stock_model(), root / "first")
    model.load_adapter(root / "first", "again")
    with pytest.raises(ValueError, match="each other's sinks"):
        hf.enable(model)


def test_enable_says_when_it_cannot_tell_whether_an_adapter_has_replaced_the_sinks(saved, said):
    hf.enable(peft.PeftModel.from_pretrained(stock_model(), saved[0] / "first"))  # its config tells
    hf.enable(peft.PeftModel.from_pretrained(hf.enable(stock_model()), saved[0] / "plain"))
    hf.enable(adapted(stock_model("qwen3")))
    assert said == []
    hf.enable(peft.PeftModel.from_pretrained(stock_model(), saved[0] / "first").get_decoder())  # which has no config
    assert ["got its adapter before enable" in line for line in said] == [True]


def test_a_load_that_fails_freezes_nothing(tmp_path):
    model = hf.enable(stock_model())
    with pytest.raises(ValueError, match="adapter"):
        model.load_adapter(str(tmp_path))
    assert all(x.requires_grad for x in model.parameters())


@pytest.mark.parametrize("copied", ["layers.0.self_attn", "self_attn"])
def test_sinks_that_peft_copied_are_left_to_it(copied, tmp_path):
    model = adapted(hf.enable(stock_model()), target_modules=["up_proj"], modules_to_save=[copied])
    expected = logits(trained(hf.train_sinks(model)))
    model.save_pretrained(tmp_path)
    assert_same(without_this_package(tmp_path), expected)
    assert_same(logits(peft.PeftModel.from_pretrained(hf.enable(stock_model()), tmp_path)), expected)


def test_sinks_that_were_unfrozen_by_hand_are_reported(tmp_path):
    config, model = lora(), hf.enable(stock_model())
    model.state_dict()  # all of it is trainable, but there is no adapter
    model = peft.get_peft_model(model, config)
    model.get_base_model().model.layers[1].self_attn.sinks.requires_grad_()
    with pytest.warns(UserWarning, match="train_sinks"):
        trained(model).save_pretrained(tmp_path)
    hf.train_sinks(model).save_pretrained(tmp_path)
    assert_same(without_this_package(tmp_path), logits(model))
    assert config.modules_to_save is None


def test_a_compiled_model_follows_the_switch(saved):
    root, expected = saved
    model = peft.PeftModel.from_pretrained(hf.enable(stock_model()), root / "first")
    compiled = torch.compile(model.get_base_model(), backend="eager", fullgraph=True)
    assert_same(logits(compiled, use_cache=False), expected["first"])
    with model.disable_adapter():
        assert_same(logits(compiled, use_cache=False), expected["base"])


@pytest.mark.gpu
@pytest.mark.core
def test_a_replayed_step_follows_the_switch(saved):
    model = peft.PeftModel.from_pretrained(hf.enable(stock_model()), saved[0] / "first")
    stock = peft.PeftModel.from_pretrained(stock_model(), saved[0] / "first")
    assert_same_generation(generate(model, tokens(1)), generate(stock, tokens(1)))
    assert "replayed" in hf.decode_path(model.get_base_model())
    with model.disable_adapter():
        assert_same_generation(generate(model, tokens(1)), generate(stock_model(), tokens(1)))


@pytest.mark.gpu
def test_replicas_on_two_devices_train_the_adapters_sinks():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = hf.train_sinks(adapted(hf.enable(stock_model())))
    losses = (x(tokens(), labels=tokens(), use_cache=False).loss for x in (torch.nn.DataParallel(model, [0, 1]), model))
    assert_same(*(torch.autograd.grad(loss.mean(), learning_sinks(model)) for loss in losses))


def test_what_cannot_have_them_is_refused(saved, tmp_path):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for model in (None, stock_model(), peft.get_peft_model(stock_model(), prefix)):
        with pytest.raises(TypeError, match="get_peft_model"):
            hf.train_sinks(model)
    with pytest.raises(ValueError, match="no sinks"):
        hf.train_sinks(adapted(stock_model("qwen3")))
    (model := adapted(stock_model())).add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match="one active adapter"):
        hf.train_sinks(model)
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "model.rotary_embs", "lm_head"
    placement = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    with pytest.raises(NotImplementedError, match="offloaded"):
        hf.train_sinks(adapted(load_stock(saved[0] / "base", device_map=placement, offload_folder=tmp_path)))


class TestWhatVersion02Stored:
    """`released/make_adapters.py` made the file."""

    @pytest.fixture(autouse=True)
    def _open(self):
        self.stored = pickle.loads(stored("adapters.pickle"))
        shape, weights = pickle.loads(stored("weights.pickle"))
        self.base = transformers.GraniteSWAForCausalLM(transformers.GraniteSWAConfig(**shape)).eval()
        self.base.load_state_dict(weights)
        self.expected = self.stored["logits"] | {"base": self.base(IDS).logits}

    def check(self, model, name="default"):
        assert_same(model(IDS).logits, self.expected[name])

    def test_an_adapter_loads_and_training_resumes(self, tmp_path):
        for name, data in self.stored["files"].items():
            (tmp_path / name).write_bytes(data)
        self.check(peft.PeftModel.from_pretrained(copy.deepcopy(self.base), tmp_path))
        model = hf.train_sinks(peft.PeftModel.from_pretrained(hf.enable(self.base), tmp_path, is_trainable=True))
        self.check(model)
        with model.disable_adapter():
            self.check(model, "base")
        weights, moments = pickle.loads(self.stored["state"])
        (optimizer := torch.optim.Adam(learning(model))).load_state_dict(moments)
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        self.check(model, "resumed")
        model.load_state_dict(weights)
        self.check(model)

    def test_an_adapter_that_was_loaded_before_enable_is_reported(self, tmp_path, said):
        for name, data in self.stored["files"].items():
            (tmp_path / name).write_bytes(data)
        self.check(hf.enable(peft.PeftModel.from_pretrained(self.base, tmp_path)))
        assert ["also under disable_adapter()" in line for line in said] == [True]

    def test_a_pickled_model_opens_with_its_reference_and_its_base(self):
        model = pickle.loads(pickle.dumps(pickle.loads(self.stored["model"])))
        self.check(model)
        assert len(learning_sinks(model)) == 2
        with model.disable_adapter():
            self.check(model, "base")
        model.set_adapter("ref")
        self.check(model, "ref")

    def test_a_pickled_model_with_liger_opens(self):
        for model in pickle.loads(self.stored["liger"]):
            self.check(model, "base")
            assert isinstance(model, hf.integrations.liger.FusedLoss)
            assert isinstance(model.model.layers[0].mlp, hf.integrations.liger.FusedSwiGLU)
