"""A replayed `generate` gives what stock eager's does, whatever the call asks for and whatever changes meanwhile."""

import copy
import functools
import inspect
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from granite_swa_kernels import hf
from granite_swa_kernels.hf import cache as caches
from granite_swa_kernels.hf.generation import obstacles, replay, step

from .test_released import RELEASES, stored
from .tiny import (
    CACHE,
    DEVICE,
    PADDING,
    WINDOW,
    assert_same,
    assert_same_generation,
    stock_model,
    tokens,
    twins,
    wrapper,
)
from .tiny import generate as generate_briefly

NEW = 12
REPLAYS = NEW - 2 - replay.PAUSE  # the prompt gives the first token, and one step warms up
REPLAYED = "replayed from a CUDA graph"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:granite_swa_kernels decodes without")]


def generate(model, ids=None, **options):
    torch.manual_seed(3)
    return generate_briefly(model, tokens() if ids is None else ids, **{"max_new_tokens": NEW, **options})


def compare(ours, stock, ids=None, **options):
    actual = generate(ours, ids, **options)
    assert_same_generation(actual, generate(stock, ids, **options))
    return actual


def after(count, action):
    """Keywords by which `action` runs between two steps, once there are `count` new tokens."""

    def criterion(ids, scores, **_):
        if ids.shape[1] == tokens().shape[1] + count:
            action()
        return ids.new_zeros(len(ids), dtype=torch.bool)

    return {"stopping_criteria": [criterion]}


def with_lora(model, **options):
    torch.manual_seed(4)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {"ids": tokens(1, 1)},
        {"attention_mask": PADDING["ones"]},
        {"attention_mask": PADDING["holes"]},
        {"position_ids": torch.arange(13, device=DEVICE)[None] * 2},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "logits_processor": [lambda ids, x: x.roll(1, 1)]},
        pytest.param({"num_beams": 2, "do_sample": True, "attention_mask": PADDING["left"]}, marks=pytest.mark.core),
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_calls(options, graphs, said):
    ours, stock = twins()
    compare(ours, stock, **options)
    assert (graphs.captures, graphs.replays, hf.decode_path(ours), said) == (1, REPLAYS, REPLAYED, [])


@pytest.mark.parametrize(
    ("model_type", "experts"), [("granitemoe_swa", "batched_mm"), ("gpt_oss", "batched_mm"), ("gpt_oss", "eager")]
)
def test_experts_are_replayed_unless_they_read_the_device(model_type, experts, graphs):
    ours, stock = twins(model_type, **EXPERTS)
    ours.set_experts_implementation(experts)
    compare(ours, stock, attention_mask=PADDING["left"])
    assert graphs.replays == REPLAYS * (experts == "batched_mm")
    assert ("reads its routing" in hf.decode_path(ours)) == (experts == "eager")


def test_a_graph_keeps_no_large_copies_of_experts(graphs, monkeypatch):
    ours, _ = twins("granitemoe_swa", **EXPERTS)
    ours.set_experts_implementation("batched_mm")
    monkeypatch.setattr(obstacles, "MOST_COPIED", 2 * 2 * 3 * 40 * 48 * 4)  # two experts for each of two tokens
    generate(ours), generate(ours, tokens(3))
    assert (graphs.replays, "copies too many experts" in hf.decode_path(ours)) == (REPLAYS, True)


@pytest.mark.parametrize("model_type", ["granitemoe_swa", "gpt_oss"])
@pytest.mark.parametrize("experts", [None, "grouped_mm"])
def test_no_capture_of_16_bit_experts_fails(model_type, experts, graphs):
    ours = twins(model_type, **EXPERTS)[0].bfloat16()
    if experts:
        ours.set_experts_implementation(experts)
    assert torch.stack(generate(ours).logits).isfinite().all()
    assert graphs.replays == REPLAYS * ("reads its routing" not in hf.decode_path(ours))


def test_a_wrapper_with_rope_by_layer_from_embeddings_in_inference_mode(graphs):
    stock = stock_model(layer_rope_theta=[0, 500.0])
    with torch.inference_mode(), torch.device(DEVICE):
        compare(wrapper(stock), stock, tokens()[:, :0], inputs_embeds=stock.get_input_embeddings()(tokens()))
    assert graphs.replays == REPLAYS


def test_autocast(graphs):
    ours, _ = twins()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual, expected = generate(ours), generate(hf.enable(copy.deepcopy(ours), replay=False))
        assert torch.is_autocast_cache_enabled()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=2**-6, atol=2**-6)
    assert graphs.replays == REPLAYS


def test_a_cache_of_another_dtype_is_no_failure(graphs):
    ours, _ = twins()
    first = generate(ours, max_new_tokens=1)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        generate(ours, first.sequences, **{CACHE: getattr(first, CACHE)})
    assert hf.decode_path(ours) == "not replayed: the cache cannot be appended to in place"


def test_a_streamer_and_an_early_end(graphs):
    ours, stock = twins()
    end, streamed = generate(stock, tokens(1)).sequences[0, -3].item(), []
    streamer = type("Streamer", (), {"put": staticmethod(streamed.append), "end": lambda _: None})()
    actual = generate(ours, tokens(1), eos_token_id=end, streamer=streamer)
    assert_same_generation(actual, generate(stock, tokens(1), eos_token_id=end))
    assert torch.cat([x.flatten() for x in streamed]).tolist() == actual.sequences[0].tolist()
    assert getattr(actual, CACHE).get_seq_length() == actual.sequences.shape[1] - 1
    assert 0 < graphs.replays == REPLAYS - (13 + NEW - actual.sequences.shape[1]) < REPLAYS


def test_logits_that_a_caller_keeps_are_never_overwritten(graphs, monkeypatch):
    ours, stock = twins()
    kept, run = [], replay.Replay.__call__
    monkeypatch.setattr(replay.Replay, "__call__", lambda *args: kept.append(run(*args)) or kept[-1])
    expected = compare(ours, stock)
    generate(ours, tokens().flip(1))
    assert_same([x[:, 0] for x in kept[replay.PAUSE : NEW - 1]], expected.logits[replay.PAUSE + 1 :])


@pytest.mark.parametrize("own", [None, DynamicCache])
def test_a_second_turn_on_a_returned_cache_or_the_callers_own(own, graphs):
    ours, stock = twins()
    cache = {} if own is None else {CACHE: DynamicCache()}
    first = generate(ours, **cache)
    ids, cache = torch.cat([first.sequences, tokens(length=3)], 1), getattr(first, CACHE)
    for model, copied in ((stock, copy.deepcopy(cache)), (ours, pickle.loads(pickle.dumps(cache))), (ours, cache)):
        assert_same_generation(generate(model, ids, **{CACHE: copied}), generate(stock, ids))
    assert graphs.replays == 3 * REPLAYS


def test_the_cache_grows_with_the_text_and_window_layers_stay_rings(graphs, monkeypatch):
    monkeypatch.setattr(step, "ROOM", 8)
    monkeypatch.setattr(caches, "SPARE_SLOTS", 1)
    ours, stock = twins()
    stop = {"stopping_criteria": [lambda ids, *_, **__: ids.new_full((2,), ids.shape[1] == 40).bool()]}
    actual = compare(ours, stock, max_new_tokens=10**6, attention_mask=PADDING["left"], **stop)
    full, window = (layer._slots.keys.shape[1] for layer in getattr(actual, CACHE).layers)
    assert (full <= 40 + 9, window, graphs.captures, hf.decode_path(ours)) == (True, WINDOW, 3, REPLAYED)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_lora(options, graphs):
    ours, stock = (with_lora(model, **options) for model in twins())
    compare(ours, stock)
    assert (graphs.replays, hf.decode_path(ours)) == (REPLAYS, REPLAYED)


def test_trained_sinks_go_with_their_adapter(graphs):
    ours, stock = twins()
    adapted = hf.train_sinks(with_lora(ours))
    _layer(adapted).self_attn.sinks().data += 2
    with adapted.disable_adapter():
        compare(adapted, stock)
    assert_same_generation(generate(adapted), generate(hf.enable(copy.deepcopy(adapted), replay=False)))
    assert graphs.replays == 2 * REPLAYS


def _layer(model):
    return model.get_decoder().layers[1]


def _new_data(model):
    weight = _layer(model).mlp.up_proj.weight
    weight.data = -weight.data


CHANGES = {
    "new data": _new_data,
    "new parameter": lambda m: setattr(_layer(m).self_attn, "sinks", nn.Parameter(_layer(m).self_attn.sinks - 3)),
    "moved": lambda m: m.double().float(),
    "new module": lambda m: setattr(_layer(m).mlp, "act_fn", nn.Tanh()),
    "new class": lambda m: setattr(_layer(m).mlp.act_fn, "__class__", nn.Tanh),
    "attribute": lambda m: setattr(_layer(m), "residual_multiplier", 0.5),
    "buffer": lambda m: setattr(x := m.get_decoder().rotary_embs[0], "inv_freq", x.inv_freq / 2),
    "config": lambda m: setattr(m.config, "logits_scaling", 3.0),
    "attention": lambda m: m.set_attn_implementation("eager"),
    "hook": lambda m: _layer(m).mlp.register_forward_hook(lambda module, args, out: -out),
    "hook on the model": lambda m: m.register_forward_hook(lambda module, args, out: out.logits.neg_() is None or None),
    "lora: switched": lambda m: m.set_adapter("other"),
    "lora: disabled": lambda m: m.base_model.disable_adapter_layers(),
    "lora: merged": lambda m: m.merge_adapter(),
    "lora: scaled": lambda m: _layer(m).mlp.up_proj.set_scale("default", 9.0),
}


@pytest.mark.parametrize(("name", "count"), [*((name, 7) for name in CHANGES), ("hook", replay.PAUSE + 2)])
def test_a_change_between_two_steps_is_noticed(name, count, graphs):
    outputs, new = [], 24 if name in ("new data", "attention") else NEW  # enough for a second graph
    for model in map(with_lora, twins()) if name.startswith("lora") else twins():
        outputs += [generate(model, max_new_tokens=new, **after(count, lambda model=model: CHANGES[name](model)))]
    assert_same_generation(*outputs)
    assert graphs.captures == (count == 7) + (name == "new data")


def test_weights_that_change_in_place_or_between_calls(graphs):
    outputs = []
    for model in twins():
        outputs += [generate(model, **after(8, _layer(model).mlp.up_proj.weight.data.neg_))]
        _new_data(model)
        outputs += [generate(model)]
    assert_same_generation(outputs[0], outputs[2])
    assert_same_generation(outputs[1], outputs[3])
    assert graphs.replays == 2 * REPLAYS


def test_a_cache_that_changes_between_two_steps(graphs):
    outputs = []
    for model in twins():
        cache = DynamicCache(config=model.config)
        change = after(8, lambda cache=cache: [layer.values.neg_() for layer in cache.layers])
        outputs += [generate(model, max_new_tokens=24, **{CACHE: cache}, **change)]
    assert_same_generation(*outputs)
    assert graphs.captures == 2


def test_a_change_at_every_step_costs_no_capture(graphs):
    ours, stock = twins()
    count = [lambda ids, scores: setattr(ours, "steps", ids.shape[1]) or scores]
    compare(ours, stock, max_new_tokens=20, logits_processor=count)
    assert graphs.captures == 0


class Custom(nn.Identity):
    def forward(self, x):
        return x


def _own_updates(model):
    update = model._update_model_kwargs_for_generation
    model._update_model_kwargs_for_generation = lambda *args, **kwargs: update(*args, **kwargs)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 16}
OBSTACLES = {  # what the reason says, and the model's config, what is done to the model, or the call's options
    "replay=False": lambda m: hf.enable(m, replay=False),
    "has a hook": lambda m: _layer(m).register_forward_pre_hook(lambda *_: None),
    "Custom has a forward of its own": lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head, Custom())),
    "has a wrapped forward": lambda m: setattr(m, "forward", functools.partial(m.forward)),
    "ForCausalLM is compiled": lambda m: m.compile(disable=True),
    "its inputs are not transformers' own": _own_updates,
    "output_hidden_states": {"output_hidden_states": True},
    "output_attentions": {"output_attentions": True},
    "the cache is static": {"cache_implementation": "static"},
    "not a DynamicCache": {"cache_implementation": "offloaded"},
    "assisted": {"prompt_lookup_num_tokens": 2, "ids": tokens(1)},
    "has is_causal": {"is_causal": True},
    "use_cache is False": {"use_cache": False},
    "too few steps": {"max_new_tokens": replay.PAUSE + replay.PAYBACK},
    "changes its frequencies": {},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_a_graph_would_skip_runs_as_without_one_and_says_why(reason, graphs, said):
    ours, stock = twins(**DYNAMIC if "frequencies" in reason else {})
    cause = OBSTACLES[reason]
    if callable(cause):
        cause(ours)
    actual = compare(ours, stock, **{} if callable(cause) else cause)
    assert (graphs.captures, reason in hf.decode_path(ours)) == (0, True)
    assert sum(reason in line for line in said if "replay" in line) == (reason not in ("replay=False", "too few steps"))
    if reason.startswith("output_"):
        assert len(actual[reason.removeprefix("output_")]) == NEW
        compare(ours, stock)  # transformers has left its hooks on the model
        assert graphs.replays == REPLAYS


def test_a_model_that_cannot_be_compared_runs_as_without_a_graph(graphs):
    ours, stock = twins()
    ours.notes = []
    ours.notes.append(ours.notes)
    with pytest.warns(UserWarning, match="RecursionError"):
        compare(ours, stock)
    assert graphs.captures == 0


def test_hooks_and_modes_see_every_step(graphs):
    ours, _ = twins()
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        generate(ours)
    with FlopCounterMode(display=False):
        generate(ours)
    assert (seen.count(ours), graphs.captures) == (NEW, 0)


def test_dropout_is_not_replayed_but_training_without_it_is(graphs):
    generate(twins(attention_dropout=0.5)[0].train())
    assert graphs.replays == 0
    compare(*(model.train() for model in twins()))
    assert graphs.replays == REPLAYS


def test_a_callers_own_loop_gets_transformers_inputs(said):
    ours, stock = twins()

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        assert torch.equal(model.prepare_inputs_for_generation(input_ids, **inputs)["input_ids"], input_ids)
        model.generate(input_ids, max_new_tokens=1, **copy.deepcopy(inputs))
        return model(input_ids, **inputs).logits

    with torch.no_grad():
        assert_same(*(model.generate(tokens(), max_new_tokens=NEW, custom_generate=loop) for model in (ours, stock)))
    assert "the loop or its inputs are not" in said[0]
    assert len({inspect.signature(model.prepare_inputs_for_generation) for model in (ours, stock)}) == 1
    with pytest.raises(ValueError, match="not used by the model"):
        generate(ours, typo=1)


def test_prompt_tuning_keeps_its_own_inputs(graphs):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ours, stock = ((torch.manual_seed(0), peft.get_peft_model(model, config).eval())[1] for model in twins())
    compare(ours, stock, attention_mask=PADDING["left"])
    assert graphs.captures == 0


def test_copies_and_pickles_replay_and_keep_the_keyword(graphs):
    ours, stock = twins()
    copies = []
    generate(ours, **after(8, lambda: copies.extend([copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))])))
    off = hf.enable(ours, replay=False)
    expected = generate(stock)
    for model in (*copies, copy.deepcopy(off), pickle.loads(pickle.dumps(off))):
        assert_same_generation(generate(model), expected)
    assert graphs.replays == 3 * REPLAYS


@pytest.mark.parametrize("release", RELEASES)
def test_a_model_that_an_earlier_release_pickled_replays(release, graphs):
    ours, ids = pickle.loads(stored(f"models{release}.pickle"))["enable"].to(DEVICE), tokens() % 9 + 1
    compare(ours, hf.enable(copy.deepcopy(ours), replay=False), ids)
    assert graphs.replays == REPLAYS
