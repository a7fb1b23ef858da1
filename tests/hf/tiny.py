"""Tiny models with non-zero sinks, each beside a twin that runs transformers' eager attention."""

import copy

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from granite_swa_kernels import GraniteSWAForCausalLM, hf
from granite_swa_kernels.hf import compat

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW = 4
VOCAB = 97
# One head dim and group size throughout, because each other pair compiles the kernels again.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": WINDOW,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CACHE = compat.CACHE


def stock_model(model_type="granite_swa", auto=AutoModelForCausalLM, seed=0, **changes):
    torch.manual_seed(seed)
    scale = {"attention_multiplier": 0.3} if model_type.startswith("granite") else {}
    config = AutoConfig.for_model(model_type, **{**SHAPE, **scale, **changes})
    model = auto.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=1.0)
    return model.to(DEVICE).eval()


def by_name(model):
    """The switch that `attn_implementation="granite_swa"` makes, without `enable`."""
    model.set_attn_implementation("granite_swa")
    return model


def wrapper(stock):
    options = {"config": stock.config, "state_dict": stock.state_dict(), "attn_implementation": hf.NAME}
    return GraniteSWAForCausalLM.from_pretrained(None, **options).to(DEVICE)


def twins(*args, switch=hf.enable, **changes):
    stock = stock_model(*args, **changes)
    return switch(copy.deepcopy(stock)), stock


def tokens(batch=2, length=13):
    return torch.randint(1, VOCAB, (batch, length), generator=torch.Generator().manual_seed(1), device="cpu").to(DEVICE)


def rows(*texts):
    """An integer tensor with a row of digits for each text."""
    return torch.tensor([[int(digit) for digit in text] for text in texts], device=DEVICE)


PADDING = {
    "none": None,
    "ones": rows("1111111111111", "1111111111111"),
    "left": rows("1111111111111", "0000001111111"),
    "right": rows("1111111111100", "1111111000000"),
    "holes": rows("0110111000001", "1111001110111"),
}


def assert_same(actual, expected):
    """Equal up to float32 rounding through a few layers."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_step(ours, stock, ids, **inputs):
    """Logits, loss and every gradient."""
    outputs = [model(ids, labels=ids, **inputs) for model in (ours, stock)]
    for output in outputs:
        output.loss.backward()
    assert_same(outputs[0].logits, outputs[1].logits)
    assert_same(outputs[0].loss, outputs[1].loss)
    assert_same(gradients(ours), gradients(stock))


def generate(model, ids, **options):
    defaults = {"max_new_tokens": 7, "do_sample": False, "disable_compile": True}
    return model.generate(ids, output_logits=True, return_dict_in_generate=True, **{**defaults, **options})


def assert_same_generation(actual, expected):
    torch.testing.assert_close(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


def tokenizer(**special):
    """Its words are the numbers of their tokens."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", **special)
