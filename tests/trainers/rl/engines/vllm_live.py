"""Checks the vLLM engine against a real server, started on MODEL as the STR-GRPO page says:

python tests/trainers/rl/engines/vllm_live.py http://127.0.0.1:8000 MODEL

It syncs an adapter and then whole weights, so the server must be restarted afterwards.
"""

import io
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from atmem_trainers.config import LoraConfig, ModelConfig, OptimizerConfig
from atmem_trainers.modeling.model import load_model
from atmem_trainers.rl.config import VllmConfig
from atmem_trainers.rl.engines.protocol import GenerationRequest
from atmem_trainers.rl.engines.vllm import VllmEngine
from atmem_trainers.training.learner import Learner

TEMPERATURE = 0.7


def build_prompt(encoder):
    parts = [{"type": "text", "text": "You pay invoices on a phone. " * 30 + "What do you see?"}]
    if encoder.processor:
        pixels = np.random.default_rng(0).integers(256, size=(160, 72, 3), dtype="u1")
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        parts.append({"type": "image", "image": png.getvalue()})
    return encoder.encode_prompt([{"role": "user", "content": parts}])


def check_weight_sync(engine, learner):
    """Assert that after each sync, the logprob mismatch is far below one training step's change."""
    model, encoder = learner.model, learner.model.encoder
    requests = [GenerationRequest(seed, build_prompt(encoder), seed, 16) for seed in range(2)]
    options = {"temperature": TEMPERATURE, "banned_ids": encoder.banned_ids}
    for _ in range(3):
        with engine.serve_weights(learner) as generate:
            cold, warm = (generate([request])[0] for request in requests)
        assert cold.cached_tokens == 0 < warm.cached_tokens
        samples = [
            encoder.append_reply_tokens(requests[0].prompt, completion.tokens)
            for completion in (cold, warm)
        ]
        before = torch.cat(model.compute_logprobs(samples, **options))
        learner.step(samples, lambda _, logprobs: logprobs.sum(), 1)
        step_change = (torch.cat(model.compute_logprobs(samples, **options)) - before).abs().mean()
        mismatch = (torch.tensor(cold.logprobs + warm.logprobs) - before).abs().mean()
        print(f"lora={bool(model.adapter_config)} {mismatch=:.1e} {step_change=:.1e}", flush=True)
        assert mismatch < step_change / 4


url, name = sys.argv[1:]
engine = VllmEngine(VllmConfig(urls=[url]), TEMPERATURE, Path("runs/vllm-live"))
for lora, rate in ((LoraConfig(), 2e-4), (None, 1e-5)):
    model = load_model(ModelConfig(name=name, lora=lora))
    check_weight_sync(engine, Learner(model, OptimizerConfig(learning_rate=rate, warmup=0), 100))
