"""A program that names flash attentions, for test_run.py to start offline. It prints each model that it builds."""

from unittest import mock

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.integrations import flash_attention

from tests.hf import tiny

HUB = "kernels-community/vllm-flash-attn3"
PACKED = {"position_ids": tiny.rows("0123456010123"), "use_cache": False}


def build(model_type, name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **tiny.SHAPE, **changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=name).to(tiny.DEVICE).eval()
    assert model.config._attn_implementation == name
    print(type(model).__name__, "beneath", name)
    return model


def beside_eager(model, work):
    """The results of `work`, through a patch such as a stack makes, and then under transformers' eager attention."""
    name, stock = model.config._attn_implementation, flash_attention._flash_attention_forward
    with mock.patch.object(flash_attention, "_flash_attention_forward", wraps=stock) as patch:
        actual = work(model)
    assert patch.called
    model.set_attn_implementation("eager")
    expected = work(model)
    model.set_attn_implementation(name)
    return actual, expected


def packed_step(model):
    model.zero_grad()
    output = model(tiny.tokens(1), labels=tiny.tokens(1), **PACKED)
    output.loss.backward()
    return output.logits, tiny.gradients(model)


def check_packing_with_padding(model):
    """Eager lets these documents see one another, so each is compared with itself alone."""
    ids, mask = tiny.tokens(), tiny.rows("1111111111100", "1111111111111")
    with torch.no_grad():
        logits = model(ids, attention_mask=mask, position_ids=tiny.rows("0123450123401", "0120123456789")).logits
        for row, span in ((0, slice(0, 6)), (0, slice(6, 11)), (1, slice(0, 3)), (1, slice(3, 13))):
            tiny.assert_same(logits[row, span], model(ids[None, row, span]).logits[0])


def padded_generation(model):
    return tiny.generate(model, tiny.tokens(), attention_mask=tiny.PADDING["left"])


def main():
    assert transformers.utils.is_flash_attn_2_available(kernels_fallback_ok=True)
    for name in ("flash_attention_2", "flash_attention_3", "flash_attention_4", f"{HUB}@main", HUB):
        model = build("granite_swa", name)
        tiny.assert_same(*beside_eager(model, packed_step))
    check_packing_with_padding(model)
    tiny.assert_same_generation(*beside_eager(model, padded_generation))
    tiny.assert_same(
        *beside_eager(build("qwen3", "kernels-community/flash-attn2", use_sliding_window=True), packed_step)
    )

    prompt, options = tiny.tokens(1), {"max_new_tokens": 5, "do_sample": False}
    pages = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, use_cuda_graph=False)
    batched = model.generate_batch(prompt.tolist(), GenerationConfig(**options, eos_token_id=-1), pages)
    expected = model.generate(prompt, **options)[:, prompt.shape[1] :]
    assert [x.generated_tokens for x in batched.values()] == expected.tolist()


if __name__ == "__main__":
    main()
