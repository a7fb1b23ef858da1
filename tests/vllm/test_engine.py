"""vLLM's own engine and server on a CPU, against transformers' eager attention."""

import concurrent.futures
import importlib.util
import json
import multiprocessing
import os
import site
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from bench import trained
from tests.hf.test_trained_weights import STORY
from tests.hf.tiny import VOCAB, stock_model

from . import engine

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: run scripts/vllm-test")

GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 16, 40]}}
# Traced and split as on a GPU, but without the fusions, which need one.
COMPILED = {"compilation_config": {"mode": 3, "backend": "eager", "cudagraph_mode": "NONE"}, "optimization_level": 0}
TOKENS = torch.randint(1, VOCAB, (120,), generator=torch.Generator().manual_seed(0)).tolist()
# The second batch starts with four pages of the first, which reach past the window.
BATCHES = [[TOKENS[:5], TOKENS[5:75], TOKENS[75:112]], [TOKENS[5:69] + TOKENS[112:]]]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("vllm"))
    return engine.ENVIRONMENT | {"VLLM_CACHE_ROOT": folder, "VLLM_CONFIG_ROOT": folder}


@pytest.fixture(scope="module")
def generate(environment):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, site.addsitedir, (engine.ON_CPU,)) as process:
        with mock.patch.dict(os.environ, environment, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
            process.submit(int).result()  # starts it
        yield lambda *args, by=engine.generate, **options: process.submit(by, *args, **options).result()


def saved_model(folder, model_type="granite_swa"):
    # vLLM gives gpt-oss its windows on the even layers, whatever the config says.
    shape = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "hidden_size": 640}
    experts = {} if model_type == "granite_swa" else {"num_local_experts": 4, "num_experts_per_tok": 2}
    model = stock_model(model_type, initializer_range=0.04, **shape, **experts).cpu()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def largest_difference(model, completions, cache=lambda: None):
    """Of the log-probabilities. The tokens must be the model's greedy ones."""
    differences = []
    for prompt, tokens, logprobs, _ in completions:
        assert len(tokens) == engine.NEW_TOKENS
        logits = model(torch.tensor([prompt + tokens[:-1]]), past_key_values=cache(), logits_to_keep=len(tokens)).logits
        best = logits[0].log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        differences.append(torch.tensor(logprobs) - best.values)
    return torch.cat(differences).abs().max().item()


def assert_chunks_mixed_batches_and_a_prefix_hit(run):
    assert any(1 < new < length for call in run.calls for new, length in zip(call.queries, call.lengths, strict=True))
    assert any(1 in call.queries and max(call.queries) > 1 for call in run.calls)
    assert run.completions[-1].cached >= 64


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("granite_swa", COMPILED), ("granitemoe_swa", GRAPHS), ("gpt_oss", GRAPHS)],
    ids=["granite_swa-compiled", "granitemoe_swa-graphs", "gpt_oss-graphs"],
)
def test_the_engine_gives_transformers_tokens(generate, model_type, options, tmp_path):
    model = saved_model(tmp_path, model_type)
    run = generate(tmp_path, BATCHES, **options)
    assert largest_difference(model, run.completions) < 2e-5
    assert_chunks_mixed_batches_and_a_prefix_hit(run)
    assert any(0 in call.queries and sum(call.queries) < call.rows for call in run.calls) == (options is GRAPHS)


def test_an_fp8_cache(generate, tmp_path):
    model, scales = saved_model(tmp_path), (0.02, 0.03)

    class Rounded(DynamicCache):
        def update(self, k, v, *args, **kwargs):
            k, v = ((x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((k, v), scales, strict=True))
            return super().update(k, v, *args, **kwargs)

    run = generate(tmp_path, BATCHES, scales, kv_cache_dtype="fp8", **GRAPHS)
    # A few values lie so near the middle of two FP8 numbers that the two programs round them apart.
    assert largest_difference(model, run.completions, Rounded) < 5e-3
    assert_chunks_mixed_batches_and_a_prefix_hit(run)


def test_speculative_decoding(generate, tmp_path):
    """Faults in the drafter's attention change no token. They show in how many drafts are accepted."""
    model, drafter = saved_model(tmp_path / "model"), saved_model(tmp_path / "drafter")
    drafter.lm_head.weight.data += 0.01 * torch.randn_like(drafter.lm_head.weight)
    drafter.save_pretrained(tmp_path / "drafter")
    drafting = {"method": "draft_model", "model": str(tmp_path / "drafter"), "num_speculative_tokens": 2}
    run = generate(tmp_path / "model", BATCHES, speculative_config=drafting, **GRAPHS)
    assert largest_difference(model, run.completions) < 2e-5
    accepted, drafted = (run.counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft"))
    assert drafted / 3 < accepted < drafted


def test_batch_invariance_gives_a_request_the_same_bits_alone_in_a_batch_and_after_a_prefix_hit(generate, tmp_path):
    saved_model(tmp_path)
    prompt = BATCHES[0][1]
    alone, again = ({"prompt_token_ids": prompt, "cache_salt": salt} for salt in ("first", "second"))
    batches = [[alone], [BATCHES[0][2], again, BATCHES[0][0]], [again]]

    def repeats(variable):
        """For each query of the request alone, in both layers: how often the run has it with the very same output."""
        run = generate(tmp_path, batches, variable, by=engine.generate_invariantly)
        assert_chunks_mixed_batches_and_a_prefix_hit(run)
        digests = [digest for call in run.calls for digest in call.digests]
        return [(x[0], digests.count(x)) for x in digests[: 2 * (len(prompt) + engine.NEW_TOKENS - 1)]]

    assert all(count == (2 if place < 64 else 3) for place, count in repeats("1"))  # the hit skips four pages
    assert any(count == 1 for _, count in repeats("0"))


def test_a_cache_that_the_op_cannot_read_is_refused_at_start_up(generate, tmp_path):
    saved_model(tmp_path)
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        generate(tmp_path, [], kv_cache_dtype="fp8_e5m2")


def test_a_request_through_vllm_serve_on_two_ranks(environment, tmp_path):
    model, prompt = saved_model(tmp_path), BATCHES[0][1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--host", "127.0.0.1", "--port", str(port)]
    for name, value in (engine.OPTIONS | {"tensor_parallel_size": 2}).items():
        flag = f"--{name.replace('_', '-')}"
        command += [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]
    body = {"prompt": prompt, "max_tokens": engine.NEW_TOKENS, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    url, headers = f"http://127.0.0.1:{port}", {"Content-Type": "application/json"}
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    variables = os.environ | environment | {"PYTHONPATH": engine.ON_CPU}
    with subprocess.Popen(command, env=variables, cwd=tmp_path) as server:
        try:
            deadline = time.monotonic() + 600
            while True:
                assert server.poll() is None
                assert time.monotonic() < deadline
                try:
                    fetch(f"{url}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
            with fetch(request, timeout=120) as response:
                [choice] = json.load(response)["choices"]
        finally:
            server.terminate()
    completion = engine.Completion(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], 0)
    assert largest_difference(model, [completion]) < 2e-5


def test_trained_weights(generate, tmp_path):
    """granite-4.0-350m as GraniteSWA, with random sinks and prompts that pass its window."""
    try:
        downloaded = trained.download()
    except Exception as error:  # the hub's errors and its HTTP client's share no other base class
        pytest.skip(f"{trained.SOURCE} cannot be downloaded: {error}")
    trained.save_as_granite_swa(downloaded, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    torch.manual_seed(0)
    for layer in model.model.layers:
        layer.self_attn.sinks.data.normal_()
    model.save_pretrained(tmp_path)
    prompts = AutoTokenizer.from_pretrained(tmp_path)(["The capital of France is", STORY * 4, STORY * 4 + "One day"])
    short, long, longer = prompts.input_ids
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 128 << 20}
    try:
        run = generate(tmp_path, [[short, long], [longer]], **sizes)
    finally:
        (tmp_path / "model.safetensors").unlink()  # pytest keeps old temporary folders, and this is 700 MB
    difference = largest_difference(model.float(), run.completions)
    print(f"largest difference in a log-probability: {difference:.1e}")
    assert difference < 2e-4
    assert_chunks_mixed_batches_and_a_prefix_hit(run)
    assert run.completions[-1].cached > model.config.sliding_window
