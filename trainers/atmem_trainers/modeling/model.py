"""The trainers' model wrapper, which computes the logprobs of samples' reply tokens."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from atmem_trainers import distributed
from atmem_trainers.config import ModelConfig
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.prefix_tree import (
    SamplePack,
    TreeBranch,
    pack_samples,
    pack_with_shared_prefixes,
)
from atmem_trainers.data.samples import ImageSpan, Sample, TokenArray
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling import quantization
from atmem_trainers.modeling.attention import TREE_ATTENTION, AttentionPaths
from atmem_trainers.modeling.layers import LOGITS_PER_CHUNK, LayerRunner, override_forward
from atmem_trainers.modeling.lora import add_adapters
from atmem_trainers.modeling.prefix_kv import PrefixKvStack
from atmem_trainers.modeling.vision import VisionFeatureCache

# Architectures for which tests show that a pack equals the network's own forward pass.
_PACKED_DECODERS = {"llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text"}
_PACKED_MODELS = _PACKED_DECODERS | {"qwen3_vl", "idefics3"}
_PADDING_PACK = SamplePack(
    (TreeBranch(-1, Sample(np.zeros(3, np.int64), np.zeros(3, np.uint8), (), 2), 0, 2),)
)


class PolicyModel(nn.Module):
    """A transformers network and its encoder. It stays in eval mode, so dropout is disabled.

    If `supports_packing` is false, each sample runs alone through the network's own `forward`.
    """

    def __init__(self, network: Any, encoder: SampleEncoder, config: ModelConfig) -> None:
        super().__init__()
        self.network = network
        self.encoder = encoder
        self.config = config
        self.device: torch.device = network.device
        self.dtype: torch.dtype = network.dtype
        self.text_config = network.config.get_text_config()
        self.supports_packing = _can_pack(network.config)
        is_gpu = self.device.type == "cuda"
        self.vision_cache = VisionFeatureCache(
            network, encoder, should_compile=config.compile and is_gpu
        )
        if is_gpu and config.gpu_memory_gb:
            memory_fraction = config.gpu_memory_gb * 1e9 / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_fraction))
        network.requires_grad_(False)
        self.language_modules.requires_grad_(True)
        adapted_modules = self.layers or [self.decoder]
        self.adapter_config = config.lora and add_adapters(network, adapted_modules, config.lora)
        self.eval()

    @property
    def decoder(self) -> Any:
        """The language model without its head."""
        return self.network.get_decoder()

    @property
    def language_modules(self) -> nn.Module:
        """Every module except the vision encoder and its projector, which are frozen."""
        if not self.encoder.processor:
            return self.network  # type: ignore[no-any-return]
        return nn.ModuleList([self.decoder, self.network.get_output_embeddings()])

    @property
    def pack_tokens(self) -> int:
        """The maximum pack size. It is large wherever each pack repeats the shared prefix."""
        return self.config.pack_tokens or (512 if self._is_single_cpu_process else 16_384)

    @property
    def _is_single_cpu_process(self) -> bool:
        return self.device.type == "cpu" and distributed.get_world_size() == 1

    @property
    def layers(self) -> list[nn.Module]:
        return [
            module
            for module in self.decoder.modules()
            if isinstance(module, GradientCheckpointingLayer)
        ]

    @torch.no_grad()
    def compute_logprobs(
        self, samples: Sequence[Sample], *, temperature: float = 1.0, banned_ids: Sequence[int] = ()
    ) -> list[Tensor]:
        """Return the logprobs of each sample's reply. With FSDP, every rank must call this."""
        logprobs_by_index: dict[int, Tensor] = {}
        for pack, logprobs in self.iter_forward_passes(samples, temperature, banned_ids):
            lengths = [len(branch.sample.reply_tokens) for branch in pack.branches]
            logprobs_by_index.update(zip(pack.indices, logprobs.cpu().split(lengths), strict=True))
        if isinstance(self, FSDPModule):
            self.reshard()
        return [logprobs_by_index[index] for index in range(len(samples))]

    def iter_forward_passes(
        self, samples: Sequence[Sample], temperature: float, banned_ids: Sequence[int]
    ) -> Iterator[tuple[SamplePack, Tensor]]:
        """Yield each pack and its logprobs. Run a pack's backward pass before the next pack.

        Raises:
            TrainingError: A sample exceeds `max_length`, or lacks a prompt or a reply.
        """
        self._validate_samples(samples)
        packs = self._build_packs(samples)
        is_sharded = isinstance(self, FSDPModule)
        max_pack_count = max(distributed.gather_values(len(packs))) if is_sharded else len(packs)
        prefix_stack = PrefixKvStack(max((pack.end for pack in packs), default=0))
        default_attention = self.text_config._attn_implementation
        with self.use_attention(TREE_ATTENTION if self.supports_packing else default_attention):
            for pack_index, pack in enumerate(packs):
                if self.supports_packing:
                    self.vision_cache.prefetch(
                        image for upcoming in packs[pack_index:][:2] for image in upcoming.images
                    )
                prefix_stack.pop_to((*pack.shared_prefixes, pack)[0].start)
                for prefix in pack.shared_prefixes:
                    prefix_stack.push_prefix(prefix.end, self._run_pack(prefix, prefix_stack))
                prefixes = prefix_stack if prefix_stack.entries else None
                yield pack, self(pack, temperature, banned_ids, prefixes)
            prefix_stack.pop_to(0)
            # Each pass gathers weights from all ranks, so ranks with fewer packs run dummy passes.
            for _ in range(max_pack_count - len(packs)):
                padding_logprobs = self(_PADDING_PACK, 1.0, ())
                if padding_logprobs.requires_grad:
                    (padding_logprobs.sum() * 0).backward()

    def prefetch_images(self, *batches: Sequence[Sample]) -> None:
        """Start preprocessing the screenshots of `batches`, in the order of their use."""
        packs = (pack for batch in batches for pack in self._build_packs(batch))
        if self.supports_packing:
            self.vision_cache.prefetch(image for pack in packs for image in pack.images)

    def forward(
        self,
        pack: SamplePack,
        temperature: float,
        banned_ids: Sequence[int],
        prefix_stack: PrefixKvStack | None = None,
    ) -> Tensor:
        """Return the concatenated logprobs of the reply tokens in `pack`."""
        if not self.supports_packing:
            sample = pack.branches[0].sample
            with self._use_layer_runner(pack):
                logits = self._compute_unpacked_logits(sample)
            return _select_logprobs(
                logits, self._to_device(sample.reply_tokens), temperature, banned_ids
            )
        hidden = self._run_pack(pack, prefix_stack)
        predictions, order = np.unique(pack.predictions, axis=1, return_inverse=True)
        row_indices, targets = self._to_device(predictions)
        logprobs = self._compute_head_logprobs(
            hidden[row_indices], targets, temperature, banned_ids
        )
        return logprobs[self._to_device(order.ravel())]

    def compute_hidden_states(
        self,
        tokens: TokenArray,
        images: Sequence[ImageSpan],
        positions: TokenArray,
        **layer_kwargs: Any,
    ) -> Tensor:
        """Return the decoder's [tokens, hidden size] output. Attention receives `layer_kwargs`."""
        hidden, image_rows, deepstack = self.embed_inputs(tokens, images)
        if torch.is_grad_enabled():
            # With frozen embeddings, the first layer would otherwise compile a graph of its own.
            hidden.requires_grad_()
        return self.run_decoder_layers(
            hidden, self._to_device(positions), image_rows, deepstack, **layer_kwargs
        )

    def run_decoder_layers(
        self,
        hidden: Tensor,
        positions: Tensor,
        image_rows: Tensor | None = None,
        deepstack: Tensor | tuple[()] = (),
        **layer_kwargs: Any,
    ) -> Tensor:
        """Run the layers on the result of `embed_inputs`, without synchronizing the device."""
        uses_mrope = self.text_config.model_type == "qwen3_vl_text"
        position_embeddings = self.decoder.rotary_emb(
            hidden, positions[:, None] if uses_mrope else positions[:1]
        )
        position_embeddings = tuple(part.contiguous() for part in position_embeddings)
        for layer_index, layer in enumerate(self.decoder.layers):
            hidden = layer(hidden, position_embeddings=position_embeddings, **layer_kwargs)
            if image_rows is not None and layer_index < len(deepstack):
                hidden = hidden.index_add(1, image_rows, deepstack[layer_index][None])
        return self.decoder.norm(hidden)[0]  # type: ignore[no-any-return]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Apply the language model head to `hidden`."""
        return self.network.get_output_embeddings()(hidden)  # type: ignore[no-any-return]

    def embed_inputs(
        self, tokens: TokenArray, images: Sequence[ImageSpan]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the input embeddings, the indices of image rows, and the DeepStack features."""
        hidden = self.network.get_input_embeddings()(self._to_device(tokens)[None])
        image_rows = self._to_device(np.flatnonzero(tokens == self.encoder.image_id))
        if not images:
            return hidden, image_rows, hidden.new_empty(0, 0, hidden.shape[-1])
        features = torch.cat(self.vision_cache.get_features(images), 1)
        return hidden.index_copy(1, image_rows, features[:1]), image_rows, features[1:]

    @contextmanager
    def use_attention(self, name: str) -> Iterator[None]:
        """Make the decoder use the attention function that is registered as `name`."""
        previous_name = self.text_config._attn_implementation
        self.text_config._attn_implementation_internal = name
        try:
            yield
        finally:
            self.text_config._attn_implementation_internal = previous_name

    def _build_packs(self, samples: Sequence[Sample]) -> list[SamplePack]:
        if not self.supports_packing:
            return pack_samples(samples, 1, tree=False)
        # FSDP needs each backward pass to follow its forward pass, but a prefix's is deferred.
        if self.config.tree and self._is_single_cpu_process:
            return pack_with_shared_prefixes(samples, self.pack_tokens)
        return pack_samples(samples, self.pack_tokens, tree=self.config.tree)

    def _run_pack(self, pack: SamplePack, prefix_stack: PrefixKvStack | None) -> Tensor:
        paths = AttentionPaths.from_pack(pack, self._template_tensor)
        prefix_kwargs = {"prefix_state": (prefix_stack, pack.start)} if prefix_stack else {}
        with self._use_layer_runner(pack):
            return self.compute_hidden_states(
                pack.tokens, pack.images, pack.positions, paths=paths, **prefix_kwargs
            )

    def _use_layer_runner(self, pack: SamplePack) -> AbstractContextManager[None]:
        token_count = pack.end - pack.start
        runner = LayerRunner(
            self.config,
            self.text_config,
            self._template_tensor,
            token_count,
            is_packed=self.supports_packing,
        )
        return override_forward(self.layers if torch.is_grad_enabled() else [], runner)

    @property
    def _template_tensor(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def _compute_head_logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, banned_ids: Sequence[int]
    ) -> Tensor:
        """Compute logits in chunks. The backward pass recomputes all but the last chunk."""

        def score_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return _select_logprobs(self.compute_logits(hidden), targets, temperature, banned_ids)

        chunk_size = LOGITS_PER_CHUNK // self.text_config.vocab_size
        *chunks, last_chunk = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
        scores = [checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat([*scores, score_chunk(*last_chunk)])

    def _compute_unpacked_logits(self, sample: Sample) -> Tensor:
        inputs: dict[str, Any] = {
            name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            for name, tensor in self.encoder.build_model_inputs(sample).items()
        }
        logit_count = len(sample.reply_tokens) + 1
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            inputs["logits_to_keep"] = logit_count
        return self.network(**inputs, use_cache=False).logits[0, -logit_count:-1]  # type: ignore[no-any-return]

    def _to_device(self, array: TokenArray) -> Tensor:
        return distributed.copy_to_device(array, self.device)

    def _validate_samples(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if len(sample) > self.config.max_length:
                raise TrainingError(
                    f"A sample has {len(sample):,} tokens, over model.max_length "
                    f"({self.config.max_length:,}). Samples are never truncated: raise the limit, "
                    "or reduce the view's budget, the history or the screenshot size."
                )
            if not 0 < sample.prompt_length < len(sample):
                raise TrainingError(
                    "A sample lacks a prompt or a reply, so it would train nothing."
                )


def load_model(config: ModelConfig, seed: int = 0) -> PolicyModel:
    """Load a Hugging Face model or directory onto this process's device.

    Args:
        config: The model's name and options.
        seed: The seed of the initial LoRA weights.

    Raises:
        TrainingError: The model cannot be loaded, or is a LoRA adapter.
    """
    torch.manual_seed(seed)
    try:
        encoder = SampleEncoder.load(config.name)
        model_class: Any = (
            AutoModelForImageTextToText if encoder.processor else AutoModelForCausalLM
        )
        network = _load_network(model_class, config)
    except (OSError, ValueError) as error:
        raise TrainingError(f"Cannot load the model {config.name}: {error}") from error
    if getattr(network, "peft_config", None):
        raise TrainingError(f"{config.name} is a LoRA adapter. Merge it into its model first.")
    context_length = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if context_length and "max_length" not in config.model_fields_set:
        config = config.model_copy(update={"max_length": min(config.max_length, context_length)})
    return PolicyModel(network, encoder, config)


def _load_network(model_class: Any, config: ModelConfig) -> Any:
    architecture = AutoConfig.from_pretrained(config.name)
    is_4bit = quantization.is_4bit_checkpoint(architecture)
    if is_4bit or config.quantization:
        quantization.import_bitsandbytes()  # Fails before any weights are downloaded.
    # The unquantized weights may not fit on the GPU, so they are quantized from host memory.
    device = (
        torch.device("cpu") if config.quantization and not is_4bit else distributed.get_device()
    )
    network = model_class.from_pretrained(
        config.name, config=architecture, dtype=choose_dtype(config), device_map=device
    )
    if is_4bit:
        quantization.convert_4bit_layers(network)
    elif config.quantization:
        quantization.quantize_decoder(network, distributed.get_device())
    return network


def choose_dtype(config: ModelConfig) -> torch.dtype:
    """Resolve `config.dtype`. `auto` is float32 on a CPU, where bfloat16 can be far slower."""
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(
        including_emulation=False
    )
    use_bfloat16 = has_bfloat16 if config.dtype == "auto" else config.dtype == "bfloat16"
    return torch.bfloat16 if use_bfloat16 else torch.float32


def _can_pack(config: Any) -> bool:
    text_config = config.get_text_config()
    return (
        config.model_type in _PACKED_MODELS
        and text_config.model_type in _PACKED_DECODERS
        and not getattr(text_config, "sliding_window", None)
        # These choose their frequencies by the longest position in the batch.
        and text_config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    )


def _select_logprobs(
    logits: Tensor, targets: Tensor, temperature: float, banned_ids: Sequence[int]
) -> Tensor:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    if banned_ids:
        banned_columns = distributed.copy_to_device(np.array(banned_ids), logits.device)
        logits = logits.index_fill(1, banned_columns, -torch.inf)
    return -nn.functional.cross_entropy(logits, targets, reduction="none")
