"""The engine that samples on vLLM servers, exchanging token IDs in both directions.

Weights are transferred as files in the run's output directory, which the servers must mount at the
same path.
"""

import base64
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import httpx
import msgspec
import tenacity
from msgspec import Meta, Struct

from atmem_sdk.agent import EndpointError, EpisodeSettings, ObservationConfig
from atmem_trainers import distributed
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.rl.config import VllmConfig
from atmem_trainers.rl.engines.protocol import Completion, GenerateFunction, GenerationRequest
from atmem_trainers.training.learner import Learner

ResponseT = TypeVar("ResponseT")
# The lowest bias that vLLM's documented range allows.
_BANNED_LOGIT_BIAS = -100
# The version that a server reports for the weights with which it started.
_INITIAL_WEIGHT_VERSION = "default"


class _TokenLogprob(Struct):
    logprob: float


class _ChoiceLogprobs(Struct):
    content: list[_TokenLogprob]


class _WeightVersionSpan(Struct):
    version: str


class _ResponseChoice(Struct):
    token_ids: Annotated[list[int], Meta(min_length=1)]
    logprobs: _ChoiceLogprobs
    weight_versions: list[_WeightVersionSpan]
    # An aborted reply was truncated by the server, and must not be scored.
    finish_reason: Literal["stop", "length"]


class _PromptTokenDetails(Struct):
    cached_tokens: int | None = None


class _TokenUsage(Struct):
    prompt_tokens_details: _PromptTokenDetails | None = None


class _GenerateResponse(Struct):
    choices: tuple[_ResponseChoice]
    prompt_token_ids: list[int]
    usage: _TokenUsage | None = None


class _ResetResponse(Struct):
    success: bool


@dataclass(frozen=True)
class _WeightSnapshot:
    """An iteration's weights: either an adapter for the server's base model, or a full model."""

    path: Path
    is_lora: bool

    @property
    def adapter_name(self) -> str | None:
        return self.path.name if self.is_lora else None

    @property
    def version(self) -> str:
        return _INITIAL_WEIGHT_VERSION if self.is_lora else self.path.name


class _VllmClient:
    def __init__(self, url: str, client: httpx.Client) -> None:
        self._url, self._client = httpx.URL(url.rstrip("/") + "/"), client

    def create_error(self, cause: str) -> EndpointError:
        return EndpointError(f"The vLLM server {self._url.copy_with(userinfo=b'')} {cause}")

    def post(self, path: str, body: Any = None) -> bytes:
        try:
            response = self._client.post(self._url.join(path), json=body)
        except httpx.RequestError as error:
            raise self.create_error(
                f"did not answer /{path}: {type(error).__name__}: {error}"
            ) from error
        if not response.is_success:
            hint = " Start it as docs/str-grpo.md says." if response.status_code == 404 else ""
            raise self.create_error(
                f"answered /{path} with {response.status_code}: {response.text[:500]}{hint}"
            )
        return response.content

    def post_and_decode(self, path: str, body: Any, response_type: type[ResponseT]) -> ResponseT:
        try:
            return msgspec.json.decode(self.post(path, body), type=response_type)
        except msgspec.DecodeError as error:
            raise self.create_error(f"returned an invalid response to /{path}: {error}") from error


@dataclass(frozen=True)
class VllmEngine:
    """Samples on vLLM servers. An episode always uses one server, which caches its prefix."""

    config: VllmConfig
    temperature: float
    weights_directory: Path

    @contextmanager
    def serve_weights(self, learner: Learner) -> Iterator[GenerateFunction]:
        api_key = os.environ.get(self.config.api_key_variable)
        with httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(self.config.timeout, connect=10),
            # A keep-alive connection that the server has just closed would fail the iteration.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        ) as client:
            servers = [_VllmClient(str(url), client) for url in self.config.urls]
            with self._synchronize_weights(learner, servers) as weights:
                yield partial(self._generate_completions, learner.model.encoder, servers, weights)

    @contextmanager
    def _synchronize_weights(
        self, learner: Learner, servers: list[_VllmClient]
    ) -> Iterator[_WeightSnapshot]:
        # vLLM keys an adapter's cache by name and path, so neither may repeat, even after a resume.
        name = distributed.gather_values(f"atmem-{learner.step_count}-{uuid.uuid4().hex[:8]}")[0]
        weights = _WeightSnapshot(
            self.weights_directory.resolve() / name, bool(learner.model.adapter_config)
        )
        if weights.is_lora:
            learner.weights.save_adapter(weights.path)
        else:
            learner.weights.export(weights.path, ObservationConfig(), EpisodeSettings())
        with ExitStack() as cleanup:
            if distributed.get_rank() == 0:
                cleanup.callback(shutil.rmtree, self.weights_directory)
                if weights.adapter_name:
                    cleanup.callback(_unload_adapter, servers, weights.adapter_name)
                with ThreadPoolExecutor(len(servers)) as pool:
                    list(pool.map(partial(_load_weights, weights), servers))
            distributed.wait_for_all_ranks()
            yield weights
            distributed.wait_for_all_ranks()

    def _generate_completions(
        self,
        encoder: SampleEncoder,
        servers: list[_VllmClient],
        weights: _WeightSnapshot,
        requests: Sequence[GenerationRequest],
    ) -> list[Completion]:
        def request_completion(request: GenerationRequest) -> Completion:
            server = servers[(request.episode_index * world_size + rank) % len(servers)]
            body = self._build_request_body(encoder, request) | {"model": weights.adapter_name}
            response = server.post_and_decode("inference/v1/generate", body, _GenerateResponse)
            return _parse_completion(server, weights, request, response)

        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(request_completion, requests))

    def _build_request_body(
        self, encoder: SampleEncoder, request: GenerationRequest
    ) -> dict[str, Any]:
        pngs = (base64.b64encode(image.png).decode() for image in request.prompt.images)
        parts = [{"type": "image_url", "url": f"data:image/png;base64,{png}"} for png in pngs]
        return {
            "token_ids": encoder.collapse_image_tokens(request.prompt),
            "content_parts": parts or None,
            "return_token_ids": True,
            "sampling_params": {
                "temperature": self.temperature,
                "seed": request.seed,
                "max_tokens": request.max_tokens,
                "stop_token_ids": encoder.stop_ids,
                "ignore_eos": True,
                "logit_bias": dict.fromkeys(encoder.banned_ids, _BANNED_LOGIT_BIAS),
                "logprobs": 0,
                "detokenize": False,
            },
        }


def _parse_completion(
    server: _VllmClient,
    weights: _WeightSnapshot,
    request: GenerationRequest,
    response: _GenerateResponse,
) -> Completion:
    [choice] = response.choices
    if unexpected_versions := {span.version for span in choice.weight_versions} - {weights.version}:
        raise server.create_error(
            f"sampled from the weights {min(unexpected_versions)!r}, not {weights.version!r}. "
            "It has restarted, or another run has changed its weights. Restart it on model.name, "
            "for this run only."
        )
    if response.prompt_token_ids != request.prompt.tokens.tolist():
        raise server.create_error(
            f"expanded a prompt to {len(response.prompt_token_ids):,} tokens that differ from the "
            f"trainer's {len(request.prompt):,}. Serve the same model and image settings."
        )
    if len(choice.logprobs.content) != len(choice.token_ids):
        raise server.create_error("did not give one logprob for each token.")
    details = (response.usage or _TokenUsage()).prompt_tokens_details or _PromptTokenDetails()
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    return Completion(choice.token_ids, logprobs, details.cached_tokens or 0)


def _load_weights(weights: _WeightSnapshot, server: _VllmClient) -> None:
    path = str(weights.path)
    if weights.is_lora:
        server.post("v1/load_lora_adapter", {"lora_name": weights.adapter_name, "lora_path": path})
    else:
        # Set the version first, so that a killed run leaves no new weights under the old version.
        server.post("update_weight_version", {"new_version": weights.version})
        server.post(
            "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}
        )
        # A reload discards the workers' encoded images, but the scheduler still lists them, so the
        # server would crash on the next repeated screenshot.
        server.post("reset_encoder_cache")
    _reset_prefix_cache(server)


def _reset_prefix_cache(server: _VllmClient) -> None:
    # Loading weights clears no cache. A reset fails with status 200 while a request holds blocks.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda reset: not reset.success),
        wait=tenacity.wait_exponential(0.05),
        stop=tenacity.stop_after_attempt(10),
    )
    try:
        retrying(server.post_and_decode, "reset_prefix_cache", None, _ResetResponse)
    except tenacity.RetryError:
        raise server.create_error(
            "would not reset its prefix cache. Is another client using it?"
        ) from None


def _unload_adapter(servers: list[_VllmClient], adapter_name: str) -> None:
    for server in servers:
        # If the server never loaded the adapter or is down, the relevant error was already raised.
        with suppress(EndpointError):
            server.post("v1/unload_lora_adapter", {"lora_name": adapter_name})
