"""What users do on a GPU, with transformers' hub layers on: the fast step is kept, or its loss is said once."""

import functools

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from granite_swa_kernels import GraniteSWAForCausalLM, hf

from .test_fused_step import FUSED, assert_within_twice_stocks_error, rounded
from .test_replay import REPLAYED, compare, generate
from .tiny import (
    PADDING,
    SHAPE,
    assert_same,
    assert_same_step,
    by_name,
    stock_model,
    tokenizer,
    tokens,
    twins,
)

pytestmark = pytest.mark.gpu
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    rounded(torch.bfloat16)[1].save_pretrained(path)
    tokenizer(padding_side="left").save_pretrained(path)
    return str(path)


def load(folder, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, dtype=torch.bfloat16, **options)


ORDERS = {
    "wrapper, device_map": lambda x: load(x, GraniteSWAForCausalLM, device_map="auto", max_memory={0: "1GB"}),
    "wrapper, moved, trained": lambda x: load(x, GraniteSWAForCausalLM).cuda().train().eval(),
    "device_map, enabled": lambda x: hf.enable(load(x, device_map="cuda")),
    "enabled, moved, training": lambda x: hf.enable(load(x)).cuda().train(),
    "by name, trained, enabled": lambda x: hf.enable(load(x, device_map=0, attn_implementation=hf.NAME).train()).eval(),
}


@pytest.mark.parametrize("order", [pytest.param(x, marks=[pytest.mark.core] * ("map" in x)) for x in ORDERS])
def test_generate_is_fused_and_replayed_however_the_model_was_loaded(order, folder, graphs, said):
    ours = ORDERS[order](folder)
    if getattr(ours, "use_kernels", False):
        assert "forward" in vars(ours.model.layers[0].mlp.act_fn)
    assert_within_twice_stocks_error(generate(ours, tokens(1)), load(folder).cuda())
    assert (hf.decode_path(ours), said) == (FUSED, [])


def test_hub_layers_are_replayed_at_a_larger_batch_but_not_a_forward_put_over_one(folder, graphs):
    ours, stock = hf.enable(load(folder, device_map="cuda")).float(), load(folder).float().cuda()
    compare(ours, stock)
    assert hf.decode_path(ours) == REPLAYED
    for model in (ours, stock):
        model.model.norm.forward = (lambda self, x: x * self.weight).__get__(model.model.norm)
    compare(ours, stock)
    assert "RMSNorm has a wrapped forward" in hf.decode_path(ours)


@TWO_GPUS
def test_a_device_map_over_two_gpus(folder, said):
    parts = "model.embed_tokens", "model.rotary_emb", "model.rotary_embs", "model.layers.0"
    places = dict.fromkeys(parts, 0) | dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), 1)
    ours = GraniteSWAForCausalLM.from_pretrained(folder, device_map=places, dtype=torch.float32)
    stock, positions = load(folder).float().cuda(), torch.arange(13, device="cuda")[None] % 5
    assert_same(*(x(tokens(), position_ids=positions, use_cache=False).logits for x in (ours, stock)))
    for _ in range(2):
        compare(ours, stock, attention_mask=PADDING["left"])
    assert ["device_map over several devices" in line for line in said] == [True]


@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize(
    ("part", "place", "cause"),
    [
        ("model.embed_tokens", "cpu", "the embeddings are offloaded"),
        ("model.embed_tokens", "disk", "the embeddings are offloaded"),
        ("lm_head", "cpu", "device_map"),
    ],
)
def test_offloaded_weights_cost_the_replay_and_say_so(part, place, cause, folder, said, tmp_path):
    parts = "model.embed_tokens", "model.rotary_emb", "model.rotary_embs", "model.layers", "model.norm", "lm_head"
    options = {"device_map": dict.fromkeys(parts, 0) | {part: place}, "offload_folder": tmp_path}
    ours = GraniteSWAForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    compare(ours, load(folder).float().cuda())
    assert (cause in hf.decode_path(ours), [cause in line for line in said]) == (True, [True])


def test_a_pipeline(folder, graphs):
    run = transformers.pipeline("text-generation", folder, device=0, dtype=torch.float32)
    options = {"batch_size": 2, "max_new_tokens": 12, "do_sample": False}
    expected = run(["5 6 7 8", "9 10"], **options)
    hf.enable(run.model)
    assert (run(["5 6 7 8", "9 10"], **options), hf.decode_path(run.model)) == (expected, REPLAYED)


def test_a_trainer_on_every_gpu_and_then_generate(folder, graphs, tmp_path):
    """With two GPUs, `Trainer` runs copies of the model under `DataParallel`."""
    pytest.importorskip("accelerate")
    rows, models = [{"input_ids": x, "labels": x} for x in tokens(4).tolist()], []
    options = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "save_strategy": "no", "report_to": []}
    for kind in (GraniteSWAForCausalLM, AutoModelForCausalLM):
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=2, **options)
        models.append(kind.from_pretrained(folder, dtype=torch.float32))
        transformers.Trainer(models[-1], arguments, train_dataset=rows).train()
    assert_same(*(model.state_dict() for model in models))
    generate(models[0].bfloat16().eval(), tokens(1))
    assert hf.decode_path(models[0]) == FUSED


@pytest.mark.parametrize(("dtype", "path"), [(torch.bfloat16, FUSED), (torch.float32, REPLAYED)])
def test_the_mixed_precision_that_a_trainer_leaves_on_the_model(dtype, path, folder, graphs, said, request):
    accelerate = pytest.importorskip("accelerate")
    reset = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    reset(), request.addfinalizer(reset)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    ours = accelerator.prepare(hf.enable(load(folder)).to(dtype))
    assert_within_twice_stocks_error(generate(ours, tokens(1)), load(folder).cuda())
    assert hf.decode_path(ours) == path
    generate(accelerator.unwrap_model(ours, keep_fp32_wrapper=False), tokens(1))
    assert (hf.decode_path(ours), said) == (path, [])


@pytest.mark.slow
def test_a_training_step_that_inductor_compiled(folder):
    ours, stock = hf.enable(load(folder, device_map="cuda")).float().train(), load(folder).float().cuda()
    torch.compiler.reset()
    ours.compile(fullgraph=True)
    assert_same_step(ours, stock, tokens(), position_ids=torch.arange(13, device="cuda")[None] % 5, use_cache=False)


def _used_config():
    return GraniteSWAForCausalLM(stock_model().config)


CAUSES = {
    "a 4D attention_mask": lambda: twins()[0](tokens(), attention_mask=torch.zeros(2, 1, 13, 13, device="cuda")),
    "output_attentions": lambda: twins()[0](tokens(), output_attentions=True),
    "float64": lambda: twins()[0].double()(tokens()),
    "attn_implementation alone": lambda: generate(by_name(stock_model()), max_new_tokens=2),
    "an earlier model left in its config": _used_config,
}


@pytest.mark.parametrize("cause", CAUSES)
@torch.no_grad()
def test_a_cause_that_the_user_could_remove_is_said_once(cause, said):
    CAUSES[cause](), CAUSES[cause]()
    assert [cause in line for line in said] == [True]


@torch.no_grad()
def test_a_compiled_model_says_so_too_and_a_choice_is_not_remarked_on(said):
    GraniteSWAForCausalLM(transformers.GraniteSWAConfig(**SHAPE, attn_implementation="eager"))
    ours, _ = twins()
    generate(hf.enable(ours, replay=False), max_new_tokens=2)
    assert said == []
    ours.compile(fullgraph=True, backend="eager")
    ours(tokens(), attention_mask=torch.zeros(2, 1, 13, 13, device="cuda"), use_cache=False)
    assert ["a 4D attention_mask" in line for line in said] == [True]
