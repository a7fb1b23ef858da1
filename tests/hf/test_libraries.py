"""`pipeline`, `device_map`, `Trainer`, PEFT and TRL, each against the same use of stock eager."""

import copy

import pytest
import torch
import transformers

from granite_swa_kernels import GraniteSWAForCausalLM, hf
from granite_swa_kernels.hf.cache import RingLayer

from . import tiny
from .test_rope import Rotations
from .tiny import CACHE, DEVICE, PADDING, assert_same, assert_same_generation, generate, stock_model, tokens

LOADERS = {
    "wrapper": GraniteSWAForCausalLM.from_pretrained,
    "enable": lambda folder, **options: hf.enable(load_stock(folder, **options)),
    "name": lambda folder, **options: load_stock(folder, attn_implementation="granite_swa", **options),
}
EXAMPLES = [{"input_ids": tokens(8)[row, :length].tolist()} for row, length in enumerate((13, 6, 9, 2, 11, 7, 13, 5))]
load_stock = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    stock_model().save_pretrained(path)
    tiny.tokenizer(eos_token="96", padding_side="left").save_pretrained(path)
    return str(path)


def test_pipeline(folder):
    prompts = [" ".join(map(str, example["input_ids"])) for example in EXAMPLES[:4]]
    ours = transformers.pipeline("text-generation", folder, model_kwargs={"attn_implementation": "granite_swa"})
    tokenizer, device = ours.tokenizer, ours.device
    wrapped = transformers.pipeline("text-generation", LOADERS["wrapper"](folder), tokenizer=tokenizer, device=device)
    stock = transformers.pipeline("text-generation", folder)
    assert [x.model.config._attn_implementation for x in (ours, wrapped, stock)] == ["granite_swa"] * 2 + ["eager"]
    *actual, expected = (x(prompts, batch_size=2, max_new_tokens=12, do_sample=False) for x in (ours, wrapped, stock))
    assert actual == [expected] * 2
    assert len(expected[0][0]["generated_text"]) > len(prompts[0])


@pytest.mark.parametrize("switch", LOADERS)
def test_a_device_map_with_an_offloaded_layer(switch, folder, tmp_path):
    pytest.importorskip("accelerate")
    main = 0 if DEVICE.type == "cuda" else "cpu"
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "model.rotary_embs", "lm_head"
    placement = dict.fromkeys(parts, main) | {"model.layers.1": "disk"}
    ours, stock = LOADERS[switch](folder, device_map=placement, offload_folder=tmp_path), stock_model()
    assert ours.model.layers[1].self_attn.sinks.is_meta
    with Rotations() as seen:
        actual = generate(ours, tokens(), attention_mask=PADDING["left"])
    assert_same_generation(actual, generate(stock, tokens(), attention_mask=PADDING["left"]))
    assert len(seen.inverse) == (0 if switch == "name" else 2 * 7)
    assert isinstance(getattr(actual, CACHE).layers[1], RingLayer) == (switch != "name")
    static = generate(ours, tokens(), attention_mask=PADDING["left"], cache_implementation="static")
    assert_same_generation(static, actual)


def settings(tmp_path, **changes):
    """Plain SGD, because Adam would turn the rounding of a vanishing gradient into a whole step."""
    pytest.importorskip("accelerate")
    return {
        "output_dir": tmp_path,
        "optim": "sgd",
        "learning_rate": 0.3,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE.type == "cpu",
        "dataloader_pin_memory": False,
    } | changes


def trained(trainer):
    """The losses of evaluation and training, and the trained parameters."""
    learning = {name: x for name, x in trainer.model.named_parameters() if x.requires_grad}
    sinks = {name: x.detach().clone() for name, x in learning.items() if "sinks" in name}
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert after < before
    assert sinks
    assert all((learning[name] != x).all() for name, x in sinks.items())
    return torch.tensor([before, *losses, after]), learning


def with_trainer(model, folder, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    data = {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES, "data_collator": collator}
    return trained(transformers.Trainer(model, transformers.TrainingArguments(**arguments), **data))


@pytest.mark.parametrize("switch", LOADERS)
def test_trainer(switch, folder, tmp_path):
    arguments = settings(tmp_path, gradient_checkpointing=True)
    assert_same(*(with_trainer(load(folder), folder, arguments) for load in (LOADERS[switch], load_stock)))


@pytest.mark.parametrize("enabled", ["before", "after"])
def test_lora_trains_generates_and_merges(enabled, folder, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.requires_grad_()
        return model

    ours = adapted(LOADERS["wrapper"](folder)) if enabled == "before" else hf.enable(adapted(load_stock(folder)))
    stock = adapted(load_stock(folder))
    assert_same(*(with_trainer(model, folder, settings(tmp_path)) for model in (ours, stock)))
    options = {"attention_mask": PADDING["left"]}
    expected = generate(stock, tokens(), **options)
    with Rotations() as seen:
        assert_same_generation(generate(ours, tokens(), **options), expected)
        assert_same_generation(generate(ours.merge_and_unload(), tokens(), **options), expected)
    assert len(seen.inverse) == 2 * 2 * 7


def test_prefix_tuning_whose_keys_come_from_a_cache(folder):
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock = peft.get_peft_model(load_stock(folder), config).to(DEVICE)
    results = []
    for model in (hf.enable(copy.deepcopy(stock)), stock):
        loss = model(input_ids=tokens(), attention_mask=PADDING["right"], labels=tokens()).loss
        results.append((loss, torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])))
    assert_same(*results)


@pytest.mark.parametrize("switch", LOADERS)
def test_trls_padding_free_sft_follows_padded_eager(switch, folder, tmp_path):
    trl = pytest.importorskip("trl")
    examples = pytest.importorskip("datasets").Dataset.from_list(EXAMPLES)

    def sft(model, padding_free):
        config = trl.SFTConfig(**settings(tmp_path, padding_free=padding_free, max_length=None, bf16=False))
        data = {"train_dataset": examples, "eval_dataset": examples}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        trainer = trl.SFTTrainer(model, config, processing_class=tokenizer, **data)
        assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == (1 if padding_free else 4)
        return trained(trainer)

    assert_same(sft(LOADERS[switch](folder), True), sft(load_stock(folder), False))
