"""Conversion of chat messages and replies to samples, using the model's chat template."""

import copy
import hashlib
import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from atmem_sdk.agent import split_reply_segments
from atmem_trainers.data.samples import ImageSpan, Sample, TokenRole
from atmem_trainers.errors import TrainingError

Messages = Sequence[Mapping[str, Any]]

# Their full processors need torchvision for video. The image processor alone does not.
_GRID_MODEL_TYPES = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
_GRID_VISION_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
# Image processors return these keys for their own use. No model accepts them.
_PROCESSOR_ONLY_KEYS = ("rows", "cols", "num_crops")
# A Unicode noncharacter, inserted into a special token's text while the template is rendered.
_ESCAPE_CHARACTER = "\ufdd0"


class SampleEncoder:
    """A model's tokenizer and, for a vision model, its processor (Qwen-VL's image processor).

    Attributes:
        stop_ids: The tokens that end a reply.
        banned_ids: The vision placeholder tokens, which a reply must not contain.
        image_id: The image placeholder token, or -1 for a text model.
    """

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self._has_image_grid = isinstance(processor, Qwen2VLImageProcessorPil)
        self._template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        if not self._template:
            raise TrainingError(f"{tokenizer.name_or_path} has no chat template. Use a chat model.")
        special_tokens = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._special_token_pattern = re.compile(
            "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True)))
        )
        self._reply_prefix, self._end_of_turn_id = self._detect_reply_delimiters()
        self._expansion_by_size: dict[
            tuple[int, int], tuple[list[int], tuple[int, int] | None]
        ] = {}
        self.stop_ids = tuple({self._end_of_turn_id, tokenizer.eos_token_id} - {None})
        self.banned_ids = tuple(tokenizer.convert_tokens_to_ids(self._get_vision_tokens()))
        self.image_id = self.banned_ids[0] if self.banned_ids else -1

    @classmethod
    def load(cls, name: str) -> "SampleEncoder":
        """Load the encoder of the Hugging Face model or directory `name`."""
        config = AutoConfig.from_pretrained(name)
        processor: Any = None
        if config.model_type in _GRID_MODEL_TYPES:
            processor = Qwen2VLImageProcessorPil.from_pretrained(name)
        elif hasattr(config, "vision_config"):
            processor = AutoProcessor.from_pretrained(name)
        return cls(AutoTokenizer.from_pretrained(name), processor)

    def save(self, directory: Path) -> None:
        """Write the tokenizer and processor files to `directory`."""
        self.tokenizer.save_pretrained(directory)
        if self.processor:
            self.processor.save_pretrained(directory)

    def encode_prompt(self, messages: Messages) -> Sample:
        """Encode `messages` as a sample that has no reply yet.

        Raises:
            TrainingError: The model or its chat template cannot represent the screenshots.
        """
        pngs = [
            part["image"]
            for message in messages
            if not isinstance(message["content"], str)
            for part in message["content"]
            if part["type"] == "image"
        ]
        if pngs and not self.processor:
            raise TrainingError("The prompt has a screenshot, but this model reads only text.")
        tokens = self._tokenize_escaped(self._render_template(messages, add_generation_prompt=True))
        if tokens.count(self.image_id) != len(pngs):
            raise TrainingError("The chat template did not write one placeholder per screenshot.")
        images: list[ImageSpan] = []
        for png in pngs:
            start = tokens.index(self.image_id, images[-1].end if images else 0)
            expansion, grid = self._expand_image_placeholder(png)
            tokens[start : start + 1] = expansion
            key = -1 - (int.from_bytes(hashlib.blake2b(png, digest_size=8).digest()) >> 1)
            images.append(ImageSpan(png, key, start, start + len(expansion), grid))
        roles = np.zeros(len(tokens), np.uint8)
        return Sample(np.array(tokens, np.int64), roles, tuple(images), len(tokens))

    def append_reply_text(self, prompt: Sample, text: str) -> Sample:
        """Return `prompt` followed by the tokens of `text` and the end-of-turn token."""
        tokens = self._tokenize_escaped(self._reply_prefix + self._escape_special_tokens(text))
        return self.append_reply_tokens(prompt, [*tokens, self._end_of_turn_id])

    def append_reply_tokens(self, prompt: Sample, tokens: Sequence[int]) -> Sample:
        """Return `prompt` followed by exactly the sampled `tokens`.

        Raises:
            TrainingError: `tokens` contains one of `banned_ids`.
        """
        if not set(tokens).isdisjoint(self.banned_ids):
            raise TrainingError(
                "A reply contains a vision placeholder. Ban those tokens when sampling."
            )
        return Sample(
            np.concatenate([prompt.tokens, np.array(tokens, np.int64)]),
            np.concatenate([prompt.roles, self._assign_roles(list(tokens))]),
            prompt.images,
            len(prompt),
        )

    def decode_reply(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, without a final stop token."""
        text_tokens = tokens[:-1] if len(tokens) and tokens[-1] in self.stop_ids else tokens
        return str(self.tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False))

    def collapse_image_tokens(self, sample: Sample) -> list[int]:
        """Return the tokens with one placeholder per image, for a server that expands them."""
        tokens: list[int] = sample.tokens.tolist()
        for image in reversed(sample.images):
            tokens[image.start : image.end] = [self.image_id]
        return tokens

    def preprocess_images(self, images: Sequence[ImageSpan]) -> dict[str, torch.Tensor]:
        """Convert the images of one sample to the vision encoder's input tensors."""
        decoded_images = [Image.open(io.BytesIO(image.png)).convert("RGB") for image in images]
        image_processor = self.processor if self._has_image_grid else self.processor.image_processor
        pixels = image_processor(images=[decoded_images], return_tensors="pt")
        return {name: value for name, value in pixels.items() if name not in _PROCESSOR_ONLY_KEYS}

    def build_model_inputs(self, sample: Sample) -> dict[str, torch.Tensor]:
        """Return `sample` as a batch of one for the network's `forward` or `generate`."""
        inputs = {"input_ids": torch.from_numpy(sample.tokens)[None]}
        if sample.images:
            inputs |= self.preprocess_images(sample.images)
            # Gemma's placeholder is not the token that it expands to.
            expanded_image_id = getattr(self.tokenizer, "image_token_id", None) or self.image_id
            for name in {"mm_token_type_ids", "token_type_ids"} & self._get_input_names():
                inputs[name] = (inputs["input_ids"] == expanded_image_id).long()
        return inputs

    def _get_input_names(self) -> set[str]:
        return (
            {"mm_token_type_ids"} if self._has_image_grid else set(self.processor.model_input_names)
        )

    def _get_vision_tokens(self) -> list[str]:
        if self._has_image_grid:
            return list(_GRID_VISION_TOKENS)
        owners = (self.processor, self.tokenizer) if self.processor else ()
        names = (
            getattr(owner, name, None)
            for owner in owners
            for name in ("image_token", "video_token")
        )
        return list(dict.fromkeys(str(name) for name in names if name))

    def _detect_reply_delimiters(self) -> tuple[str, int]:
        """Return the text that the template writes before a reply, and its end-of-turn token."""
        question = [{"role": "user", "content": "?"}]
        prompt_text = self._render_template(question, add_generation_prompt=True)
        conversation_text = self._render_template(
            [*question, {"role": "assistant", "content": _ESCAPE_CHARACTER}]
        )
        before_reply, _, after_reply = conversation_text.partition(_ESCAPE_CHARACTER)
        end_match = self._special_token_pattern.search(after_reply)
        return (
            before_reply.removeprefix(prompt_text) if before_reply.startswith(prompt_text) else "",
            self.tokenizer.convert_tokens_to_ids(end_match[0])
            if end_match
            else self.tokenizer.eos_token_id,
        )

    def _render_template(self, messages: Messages, *, add_generation_prompt: bool = False) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                [
                    {**message, "content": self._convert_content(message["content"])}
                    for message in messages
                ],
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        )

    def _convert_content(self, content: str | Messages) -> str | Messages:
        """Return a list of parts for a vision model's template, or a string for a text model's."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not self.processor:
            return self._escape_special_tokens("".join(part["text"] for part in parts))
        return [
            {"type": "text", "text": self._escape_special_tokens(part["text"])}
            if part["type"] == "text"
            else {"type": "image"}
            for part in parts
        ]

    def _escape_special_tokens(self, text: str) -> str:
        return self._special_token_pattern.sub(
            lambda match: match[0][0] + _ESCAPE_CHARACTER + match[0][1:], text
        )

    def _tokenize_escaped(self, text: str) -> list[int]:
        """Tokenize `text`, encoding each escaped special token as ordinary text."""
        if _ESCAPE_CHARACTER not in text:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        tokens: list[int] = []
        for index, segment in enumerate(re.split(f"({self._special_token_pattern.pattern})", text)):
            if index % 2:
                tokens.append(self.tokenizer.convert_tokens_to_ids(segment))
            else:
                tokens += self._plain_text_tokenizer.encode(
                    segment.replace(_ESCAPE_CHARACTER, ""), add_special_tokens=False
                )
        return tokens

    @cached_property
    def _plain_text_tokenizer(self) -> Any:
        """A tokenizer that ignores special tokens. Toggling the shared one would be a data race."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.split_special_tokens = True
        return tokenizer

    def _expand_image_placeholder(self, png: bytes) -> tuple[list[int], tuple[int, int] | None]:
        """Return an image's tokens and grid. Both depend only on the image's size."""
        image = Image.open(io.BytesIO(png))
        if image.size not in self._expansion_by_size:
            if self._has_image_grid:
                patches = self.processor(images=[image])["image_grid_thw"][0]
                rows, columns = (int(side) // self.processor.merge_size for side in patches[1:])
                self._expansion_by_size[image.size] = (
                    [self.image_id] * rows * columns,
                    (rows, columns),
                )
            else:
                encoded = self.processor(
                    text=self._get_vision_tokens()[0],
                    images=[image.convert("RGB")],
                    add_special_tokens=False,
                )
                self._expansion_by_size[image.size] = list(map(int, encoded["input_ids"][0])), None
        return self._expansion_by_size[image.size]

    def _assign_roles(self, tokens: list[int]) -> np.typing.NDArray[np.uint8]:
        """Assign roles by decoding prefixes, because re-encoding the text can give other tokens."""

        def count_characters(token_count: int) -> int:
            return len(self.decode_reply(tokens[:token_count]))

        roles = np.full(len(tokens), TokenRole.ACTION, np.uint8)
        token_counts = range(len(tokens) + 1)
        # Memory is assigned last, so that a token which spans its boundary belongs to it.
        for role_name, start, end in sorted(
            split_reply_segments(self.decode_reply(tokens)),
            key=lambda segment: segment[0] == "memory",
        ):
            first_index = bisect_right(token_counts, start, key=count_characters) - 1
            roles[first_index : bisect_left(token_counts, end, key=count_characters)] = TokenRole[
                role_name.upper()
            ]
        return roles
