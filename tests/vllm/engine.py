"""Runs vLLM's engine on a CPU. That patches torch and needs Triton's interpreter, so it takes a process of its own."""

import math
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

ON_CPU = str(Path(__file__).parent / "on_cpu")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
OPTIONS = {
    "attention_backend": "GRANITE_SWA",
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 20,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"mode": 0, "cudagraph_mode": "NONE"},
}
NEW_TOKENS = 8


class Call(NamedTuple):
    """What one layer's attention was given."""

    rows: int
    queries: list
    lengths: list
    digests: list  # of each query: its place in its request, a hash of it and a hash of its output


class Completion(NamedTuple):
    prompt: list
    tokens: list
    logprobs: list
    cached: int


class Run(NamedTuple):
    completions: list
    calls: list
    counters: dict


def generate(folder, batches, scales=(1.0, 1.0), **options):
    """Completes each batch of prompts in turn, on a cache that starts as NaN. `scales` are an FP8 cache's."""
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.attention import Attention

    from granite_swa_kernels.vllm.backend import GraniteSWAImpl

    calls, forward = [], GraniteSWAImpl.forward

    def watched(self, layer, query, key, value, kv_cache, batch, output, **others):
        assert forward(self, layer, query, key, value, kv_cache, batch, output.fill_(math.nan)).isfinite().all()
        queries, lengths = batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist()
        places = [place for new, length in zip(queries, lengths, strict=True) for place in range(length - new, length)]
        hashes = ([hash(tuple(row)) for row in x.flatten(1).tolist()] for x in (query, output))
        calls.append(Call(len(query), queries, lengths, list(zip(places, *hashes, strict=False))))

    # vLLM would look at each model class in a new process, which takes longer than the rest.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
        llm = LLM(str(folder), disable_log_stats=False, **OPTIONS | options)
    try:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        layers = [layer for layer in layers if isinstance(layer, Attention)]
        assert {type(layer.impl) for layer in layers} == {GraniteSWAImpl}
        assert not any(layer.kv_cache.any() for layer in layers), "a dummy run wrote to the cache"
        for layer in layers:
            layer.kv_cache.view(torch.uint8).fill_(0xFF)
            layer._k_scale.fill_(scales[0]), layer._v_scale.fill_(scales[1])
        sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, detokenize=False, ignore_eos=True)
        with mock.patch.object(GraniteSWAImpl, "forward", watched):
            results = [result for batch in batches for result in llm.generate(batch, sampling, use_tqdm=False)]
        counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        return Run(list(map(_completion, results)), calls, counters)
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate_invariantly(folder, batches, variable):
    """In bfloat16, with `VLLM_BATCH_INVARIANT` set. Products in float64 stand in for vLLM's invariant GPU matmul."""
    from vllm import envs
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def product(self, layer, x, bias=None):
        return (x.double() @ layer.weight.double().T).to(x.dtype)

    envs.disable_envs_cache()  # An earlier engine of this process has read them.
    try:
        with (
            mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=variable),
            mock.patch.object(UnquantizedLinearMethod, "apply", product),
        ):
            return generate(folder, batches, dtype="bfloat16")
    finally:
        envs.disable_envs_cache()


def _completion(result):
    [output] = result.outputs
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    return Completion(result.prompt_token_ids, list(output.token_ids), logprobs, result.num_cached_tokens)
