"""The TRL baseline of the GPU benchmark: `SFTTrainer` on the batches and model of `train check`."""

import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import huggingface_hub
import peft
import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers import TrainerCallback

from atmem_trainers.config import LoraConfig
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.model import PolicyModel
from benchmarks.context import Metrics

_IGNORED_LABEL = -100
# cuDNN builds an attention plan for each sequence length, so padding limits their number.
_LENGTH_MULTIPLE = 64
# The name depends on the version of transformers.
_CHECKPOINTING_OPTION = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in trl.SFTConfig.__dataclass_fields__
)


class TrlSetting(NamedTuple):
    micro_batch_size: int
    use_liger: bool = False
    compile_layers: bool = False


class _StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.timestamps.append(time.perf_counter())


def time_trl(
    model: PolicyModel, batches: Sequence[Sequence[Sample]], setting: TrlSetting
) -> Metrics:
    """Train LoRA on `batches` twice, and time the second epoch. `model` must have no adapters."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    # Spawned loader workers would each import torch and copy the dataset.
    multiprocessing.set_start_method("fork", force=True)
    is_gpu = model.device.type == "cuda"
    samples = [sample for batch in batches for sample in sorted(batch, key=len)]
    timer = _StepTimer()
    with tempfile.TemporaryDirectory() as output_directory:
        config = trl.SFTConfig(
            output_directory,
            num_train_epochs=1,
            per_device_train_batch_size=setting.micro_batch_size,
            gradient_accumulation_steps=len(batches[0]) // setting.micro_batch_size,
            bf16=is_gpu,
            use_cpu=not is_gpu,
            optim="adamw_torch_fused",
            use_liger_kernel=setting.use_liger,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            dataloader_num_workers=12 if is_gpu else 0,
            train_sampling_strategy="sequential",
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{_CHECKPOINTING_OPTION: False},
        )
        trl.SFTTrainer(
            _prepare_network(model, setting),
            config,
            data_collator=partial(_collate_rows, model.encoder, samples),
            # Both epochs are in one dataset, so that the loader prefetches across their boundary.
            train_dataset=Dataset.from_dict({"index": [*range(len(samples))] * 2}),
            processing_class=model.encoder.tokenizer,
            callbacks=[timer],
        ).train()
    seconds = timer.timestamps[-1] - timer.timestamps[len(batches) - 1]
    return {"seconds": seconds, "samples_per_second": len(samples) / seconds}


def _prepare_network(model: PolicyModel, setting: TrlSetting) -> Any:
    """Add adapters in the model's dtype, and replace the slow patch convolution by a product."""
    visual = model.network.model.visual
    projection = visual.patch_embed.proj
    visual.patch_embed.forward = lambda patches: linear(
        patches.to(model.dtype), projection.weight.flatten(1), projection.bias
    )
    if setting.compile_layers:
        for layer in model.layers:
            layer.compile(dynamic=True)
        for block in visual.blocks:
            block.compile()
    lora = LoraConfig()
    targets = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"
    adapters = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    return peft.get_peft_model(model.network, adapters, autocast_adapter_dtype=False)


def _collate_rows(
    encoder: SampleEncoder, samples: Sequence[Sample], rows: list[dict[str, int]]
) -> dict[str, Tensor]:
    """Pad on the right. Causal attention then needs no mask, and uses its fastest kernel."""
    selected = [samples[row["index"]] for row in rows]
    inputs = [encoder.build_model_inputs(sample) for sample in selected]
    length = max(map(len, selected))
    length += -length % _LENGTH_MULTIPLE
    for item, sample in zip(inputs, selected, strict=True):
        item["labels"] = item["input_ids"].clone()
        item["labels"][:, : sample.prompt_length] = _IGNORED_LABEL
        item["attention_mask"] = torch.ones(1, length, dtype=torch.long)
        for name, value in {
            "input_ids": 0,
            "mm_token_type_ids": 0,
            "labels": _IGNORED_LABEL,
        }.items():
            item[name] = pad(item[name], (0, length - len(sample)), value=value)
    return {name: torch.cat([item[name] for item in inputs]) for name in inputs[0]}
