"""The TRL baseline of the SFT benchmark. Importing the trainers would inflate its memory usage."""

import math
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import torch
import trl.trainer.utils
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.context import Metrics
from benchmarks.time_slicing import ResourceMeter

Row = dict[str, list[int]]


def run_epoch(model_directory: Path, batches: list[list[Row]], settings: Metrics) -> Metrics:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    if not settings.pop("compute_all_logits", False):
        # By default on a CPU, TRL computes logits for every token. Use its GPU code path instead.
        trl.trainer.utils._use_triton = lambda _: True
    rows = [row for batch in batches for row in batch]
    network = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    if settings.pop("compile_layers", False):
        _compile_layers(network, rows[0])
    defaults = {
        "per_device_train_batch_size": 1,
        "activation_checkpointing": False,
        "max_length": None,
    }
    config = trl.SFTConfig(
        str(model_directory.with_name("trl")),
        num_train_epochs=1,
        bf16=False,
        use_cpu=True,
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **defaults | settings,
    )
    trainer = trl.SFTTrainer(
        network,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model_directory),
    )
    # Packing reduces the row count, so the rows per batch are scaled to match.
    rows_per_batch = len(batches[0]) * len(trainer.train_dataset) / len(rows)
    micro_batch_count = math.ceil(rows_per_batch / config.per_device_train_batch_size)
    trainer.args.gradient_accumulation_steps = micro_batch_count
    meter = ResourceMeter()
    loss = trainer.train().training_loss
    return meter.read_usage() | {"loss": loss}


def _compile_layers(network: Any, row: Row) -> None:
    """Compile one graph for all layers and sequence lengths, before the timing starts."""
    for layer in network.model.layers:
        layer.compile(dynamic=True)
    network.train().model(torch.tensor([row["input_ids"]]), use_cache=False)[0].sum().backward()
    network.zero_grad()
