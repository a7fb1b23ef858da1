"""Sinks beside LoRA."""

import copy
import warnings

import pytest
import torch
import transformers

from granite_swa_kernels import hf

from .tiny import DEVICE, assert_same, stock_model, tokens

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:PEFT leaves")
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


def adapted(model, name="default", **options):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA | options), name)


def sinks(model):
    return [x for name, x in model.named_parameters() if name.endswith("sinks")]


def trained(model):
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.2)
    for _ in range(2):
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(("name", "safe", "switch"), [("default", True, hf.enable), ("other", False, lambda x: x)])
def test_trained_sinks_survive_saving_and_merging_without_this_package(name, safe, switch, tmp_path):
    model, untrained = trained(hf.train_sinks(adapted(switch(stock_model()), name))), stock_model()
    assert all((x - y).abs().min() > 0.01 for x, y in zip(sinks(model), sinks(untrained), strict=True))
    expected = model(tokens()).logits
    with model.disable_adapter():
        assert_same(model(tokens()).logits, untrained(tokens()).logits)
    model = copy.deepcopy(model)
    model.save_pretrained(tmp_path, safe_serialization=safe)
    loaded = peft.PeftModel.from_pretrained(untrained, tmp_path / name.replace("default", ""))
    assert_same(loaded(tokens()).logits, expected)
    assert_same(loaded.merge_and_unload()(tokens()).logits, expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(DEVICE)
    assert_same(merged(tokens()).logits, expected)


def test_trainer_saves_and_resumes_them(tmp_path):
    def train(**options):
        model = hf.train_sinks(adapted(hf.enable(stock_model())))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.2, report_to=[], disable_tqdm=True
        )
        transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in tokens().cpu()]
        ).train(**options)
        return sinks(model)

    assert_same(train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))


@pytest.mark.parametrize("added", ["before", "after"])
def test_trls_reference_adapter_does_not_learn(added):
    use_adapter = pytest.importorskip("trl.trainer.utils").use_adapter
    model = adapted(hf.enable(stock_model()))
    if added == "after":
        trained(hf.train_sinks(model))
    model.add_adapter("ref", model.peft_config["default"])
    hf.train_sinks(model)

    def reference():
        with use_adapter(model, "ref"):
            with model.disable_adapter():
                assert_same(model(tokens()).logits, stock_model()(tokens()).logits)
            return model(tokens()).logits

    before, first, policy = [x.clone() for x in sinks(model)], reference(), model(tokens()).logits
    if added == "before":
        assert_same(first, policy)
    trained(model)
    assert not any(map(torch.equal, sinks(model), before))
    assert torch.equal(reference(), first)


def test_the_reference_adapter_is_loaded_saved_and_deleted_with_its_own_sinks(tmp_path):
    model = trained(hf.train_sinks(adapted(hf.enable(stock_model()))))
    model.save_pretrained(tmp_path / "first")
    first, policy = model(tokens()).logits, trained(model)(tokens()).logits
    model.load_adapter(tmp_path / "first", "ref")
    assert torch.equal(model(tokens()).logits, policy)
    model.save_pretrained(tmp_path)
    for folder, expected in ((tmp_path, policy), (tmp_path / "ref", first)):
        assert_same(peft.PeftModel.from_pretrained(stock_model(), folder)(tokens()).logits, expected)
    model.set_adapter("ref")
    assert torch.equal(model(tokens()).logits, first)
    with pytest.warns(UserWarning, match="was active"):
        model.delete_adapter("ref")
    assert torch.equal(model(tokens()).logits, policy)


def test_16_bit_sinks_train_and_reload_in_the_adapters_float32(tmp_path):
    model = hf.train_sinks(adapted(hf.enable(stock_model().bfloat16())))
    model(tokens(), labels=tokens()).loss.backward()
    assert {(x.dtype, bool(x.grad.any())) for x in sinks(model)} == {(torch.float32, True)}
    trained(model).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(hf.enable(stock_model().bfloat16()), tmp_path, is_trainable=True)
    assert {x.dtype for x in sinks(loaded)} == {torch.bfloat16}  # FSDP2 wants one dtype in a merged model
    assert all(map(torch.equal, sinks(hf.train_sinks(loaded)), sinks(model)))
    hf.enable(stock_model()).load_adapter(str(tmp_path))  # with no warning: nothing is being saved


@pytest.mark.parametrize("saved", ["layers.0.self_attn", "self_attn"])
def test_sinks_that_peft_copied_are_left_to_it(saved, tmp_path):
    model = adapted(hf.enable(stock_model()), target_modules=["up_proj"], modules_to_save=[saved])
    expected = trained(hf.train_sinks(model))(tokens()).logits
    model.save_pretrained(tmp_path)
    assert_same(peft.PeftModel.from_pretrained(stock_model(), tmp_path)(tokens()).logits, expected)


@pytest.mark.parametrize("enabled", ["before", "after"])
def test_sinks_that_an_adapter_would_lose_are_reported(enabled, tmp_path):
    model = adapted(hf.enable(stock_model())) if enabled == "before" else hf.enable(adapted(stock_model()))
    model.save_pretrained(tmp_path)
    sinks(model)[1].requires_grad_()
    for save in (lambda: model.save_pretrained(tmp_path), model.state_dict):
        with pytest.warns(UserWarning, match="train_sinks"):
            save()
    hf.train_sinks(model).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="train_sinks"):
        peft.get_peft_model_state_dict(model)
    with pytest.warns(UserWarning, match="train_sinks"):
        peft.PeftModel.from_pretrained(hf.enable(stock_model()), tmp_path).save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("with_sinks", [False, True])
def test_sinks_of_an_adapter_that_was_loaded_before_enable_are_reported(with_sinks, tmp_path):
    stock_model().save_pretrained(tmp_path / "base")
    model = adapted(stock_model())
    (hf.train_sinks(model) if with_sinks else model).save_pretrained(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    loaded = trained(hf.enable(loaded.to(DEVICE, torch.bfloat16)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded.save_pretrained(tmp_path / "again")
    assert any("train_sinks" in str(x.message) for x in caught) == with_sinks


def test_sinks_that_were_frozen_again_are_reported(tmp_path):
    model = hf.enable(stock_model())
    model(tokens())  # all of it is trainable, so this says nothing of an adapter
    (model := adapted(model)).save_pretrained(tmp_path)
    sinks(model)[0].requires_grad_()
    with pytest.warns(UserWarning, match="train_sinks"):
        trained(model).requires_grad_(False).save_pretrained(tmp_path)


def test_a_whole_models_state_is_no_cause_for_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "model.layers.0.self_attn.sinks" in hf.enable(stock_model()).state_dict()


def test_what_has_no_adapter_or_no_sinks_is_refused():
    with pytest.raises(TypeError, match="get_peft_model"):
        hf.train_sinks(stock_model())
    with pytest.raises(ValueError, match="no sinks"):
        hf.train_sinks(adapted(stock_model("qwen3")))
