"""ibm-granite/granite-4.0-350m, whose layers are GraniteSWA's without the window and the sinks."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import trained as weights
from bench.finetune import finetune
from granite_swa_kernels import GraniteSWAForCausalLM
from granite_swa_kernels.cli.main import main
from tests.cli.test_commands import printed

from .tiny import DEVICE, generate

pytestmark = pytest.mark.slow
PROMPT = "The capital of France is"
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book. "
    "In winter the supply boat often stayed away for weeks, so he counted his tins and mended his nets. "
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A GraniteSWA checkpoint folder, its tokenizer, and the source model's logits for the prompt."""
    try:
        download = weights.download()
    except Exception as error:  # the hub's errors and its HTTP client's share no other base class
        pytest.skip(f"{weights.SOURCE} cannot be downloaded: {error}")
    source = AutoModelForCausalLM.from_pretrained(download, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(download)
    with torch.no_grad():
        logits = source.to(DEVICE)(**tokenizer(PROMPT, return_tensors="pt").to(DEVICE), use_cache=False).logits
    folder = tmp_path_factory.mktemp("trained")
    del source
    weights.save_as_granite_swa(download, folder)
    yield folder, tokenizer, logits
    (folder / "model.safetensors").unlink()  # pytest keeps old temporary folders, and this is 700 MB


def load(folder):
    return GraniteSWAForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)


@torch.no_grad()
def test_without_sinks_it_is_the_source_model(trained):
    folder, tokenizer, expected = trained
    logits = load(folder)(**tokenizer(PROMPT, return_tensors="pt").to(DEVICE)).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)  # of logits up to 30, after 28 layers
    assert tokenizer.decode(logits[0, -1].argmax()) == " Paris"


def test_with_sinks_and_past_the_window_it_is_stock_eager(trained):
    folder, tokenizer, _ = trained
    model = load(folder).requires_grad_(False)
    sinks = [layer.self_attn.sinks for layer in model.model.layers]
    torch.manual_seed(0)
    for sink in sinks:
        sink.normal_().requires_grad_()
    batch = tokenizer([STORY * 4, STORY], padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
    ids = batch.input_ids[:1]
    assert ids.shape[1] > model.config.sliding_window

    def run(implementation):
        model.set_attn_implementation(implementation)
        output = model(ids, labels=ids)
        gradients = torch.stack(torch.autograd.grad(output.loss, sinks))
        generated = generate(model, batch.input_ids, attention_mask=batch.attention_mask, max_new_tokens=3)
        logits = torch.cat([output.logits[0], *torch.stack(generated.logits, dim=1)])
        return output.loss, gradients, generated.sequences, logits

    loss, gradients, sequences, logits = run("granite_swa")
    stock_loss, stock_gradients, stock_sequences, stock_logits = run("eager")
    torch.testing.assert_close(loss, stock_loss)
    assert (gradients - stock_gradients).norm() < 1e-4 * stock_gradients.norm()
    assert torch.equal(sequences, stock_sequences)

    # After 28 layers, float32 rounding shows in the logits. So both runs are held to each row alone in float64.
    with torch.no_grad():
        pads = (batch.attention_mask == 0).sum(1).tolist()
        long, short = (model.double()(row[None, pad:-1]).logits[0] for row, pad in zip(sequences, pads, strict=True))
    exact = torch.cat([long[:-2], long[-3:], short[-3:]])
    assert (logits - exact).norm() <= 2 * (stock_logits - exact).norm() < 1e-4 * exact.norm()


def test_a_fine_tune_through_trainer_follows_eagers_loss_curve(trained):
    pytest.importorskip("accelerate")
    (losses, sinks, _), (stock_losses, stock_sinks, _) = (
        finetune(trained[0], fused, steps=4, batch=1, tokens=176, layers=4) for fused in (True, False)
    )
    assert len(losses) == 4
    torch.testing.assert_close(losses, stock_losses, rtol=1e-4, atol=0)
    assert sinks.abs().median() > 0.02
    assert (sinks - stock_sinks).norm() < 1e-3 * stock_sinks.norm()


def test_demo_on_the_folder(trained, capsys):
    assert main(["demo", "--model", str(trained[0]), "--prompt", PROMPT, "--new-tokens", "2"]) == 0
    output = capsys.readouterr().out
    assert "28 layers, 16/4 heads, head dim 64, window 128" in printed(output, "model")
    assert printed(output, "granite_swa").startswith("' Paris")
    assert printed(output, "stock eager").startswith("' Paris")
