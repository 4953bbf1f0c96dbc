"""Export of a learner's weights: unsharded, with LoRA merged, to a directory or a replica."""

import copy
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers import distributed
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.lora import merge_adapter
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.modeling.quantization import find_quantized_layers
from atmem_trainers.training.output_directory import write_directory_atomically

_FINGERPRINT_SAMPLE_SIZE = 256


class WeightExporter:
    """Exports a model's master weights. Every process must call each method, in the same order."""

    def __init__(self, model: PolicyModel, master_weights: Mapping[str, Tensor]) -> None:
        self._model, self._master_weights = model, master_weights
        self._replica: PolicyModel | None = None

    @torch.no_grad()
    def iter_trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight that training changes, under its name in the base model."""
        model = self._model
        if not model.adapter_config:
            for name, weight in self._master_weights.items():
                yield name, gather_full_tensor(weight).to(model.dtype)
            return
        for name, layer in model.network.named_modules():
            if hasattr(layer, "lora_A"):
                down, up = (
                    gather_full_tensor(self._master_weights[f"{name}.lora_{matrix}.default.weight"])
                    for matrix in "AB"
                )
                base = gather_full_tensor(layer.get_base_layer().weight)
                yield f"{name}.weight", merge_adapter(layer, name, (base, down, up))

    def get_rollout_model(self) -> PolicyModel:
        """Return an unsharded model with the current weights. Call it again after each step."""
        model = self._model
        if distributed.get_world_size() == 1:
            return model
        updated_weights = self.iter_trained_weights() if self._replica else self._iter_all_weights()
        if not self._replica:
            config = model.config.model_copy(update={"lora": None})
            self._replica = PolicyModel(
                self._create_empty_network(model.device), model.encoder, config
            )
            self._replica.vision_cache = model.vision_cache
        state = self._replica.network.state_dict()
        for name, weight in updated_weights:
            state[name].copy_(weight)
        return self._replica

    def save_adapter(self, directory: Path) -> None:
        """Write the LoRA weights to `directory`, in the format that peft and vLLM read."""
        if not self._model.adapter_config:
            raise TrainingError("There is no adapter to save: model.lora is not set.")
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": gather_full_tensor(weight).cpu()
            for name, weight in self._master_weights.items()
        }
        with write_directory_atomically(directory) as temporary_directory:
            if distributed.get_rank() == 0:
                self._model.adapter_config.save_pretrained(str(temporary_directory))
                save_file(
                    tensors, temporary_directory / "adapter_model.safetensors", {"format": "pt"}
                )

    def export(self, directory: Path, sight: ObservationConfig, settings: EpisodeSettings) -> None:
        """Write a Hugging Face model to `directory`, with its prompt format in `atmem.json`."""
        is_main_rank = distributed.get_rank() == 0
        state = {name: weight.cpu() for name, weight in self._iter_all_weights() if is_main_rank}
        with write_directory_atomically(directory) as temporary_directory:
            if is_main_rank:
                network = self._create_empty_network(torch.device("meta"))
                network.load_state_dict(state, assign=True)
                network.tie_weights()
                network.save_pretrained(temporary_directory)
                # `save_pretrained` rejects generation settings that many published models have.
                _build_generation_config(self._model).to_json_file(
                    temporary_directory / GENERATION_CONFIG_NAME
                )
                self._model.encoder.save(temporary_directory)
                serving_config = ServingConfig(sight=sight, settings=settings)
                (temporary_directory / ServingConfig.FILENAME).write_text(
                    serving_config.model_dump_json(indent=2), "utf-8"
                )

    def _iter_all_weights(self) -> Iterator[tuple[str, Tensor]]:
        trained_names = set()
        for name, weight in self.iter_trained_weights():
            trained_names.add(name)
            yield name, weight
        network = self._model.network
        dequantized = (
            (f"{name}.weight", layer.weight) for name, layer in find_quantized_layers(network)
        )
        for stored_name, stored in chain(network.state_dict().items(), dequantized):
            name = stored_name.replace(".base_layer.", ".")
            if name not in trained_names and ".lora_" not in name:
                yield name, gather_full_tensor(stored)

    def _create_empty_network(self, device: torch.device) -> Any:
        """Instantiate the model's architecture, without adapters or sharding."""
        network = self._model.network
        with device:
            return type(network)._from_config(
                copy.deepcopy(network.config), dtype=self._model.dtype
            )


def compute_model_fingerprint(model: PolicyModel) -> int:
    """Hash a sample of each base weight. The result is equal in float32 and bfloat16."""
    weights = [
        weight.detach().flatten()
        for name, weight in model.named_parameters()
        if ".lora_" not in name
    ]
    weights += [layer.codes.flatten() for _, layer in find_quantized_layers(model)]
    samples = (
        weight[:: len(weight) // _FINGERPRINT_SAMPLE_SIZE + 1].bfloat16() for weight in weights
    )
    return sum(zlib.crc32(sample.float().cpu().numpy().tobytes()) for sample in samples)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` detached and, if it is sharded, gathered from all ranks."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def _build_generation_config(model: PolicyModel) -> GenerationConfig:
    """Return the base model's generation config, with the end-of-turn token as a stop token."""
    config: GenerationConfig = copy.deepcopy(model.network.generation_config)
    base_eos = config.eos_token_id
    stop_ids = [base_eos] if isinstance(base_eos, int) else base_eos or []
    config.eos_token_id = list(dict.fromkeys([*stop_ids, *model.encoder.stop_ids]))
    return config
