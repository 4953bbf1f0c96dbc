import json
from contextlib import ExitStack, closing

import pytest
import tenacity
from fake_vllm_server import FakeVllmServer

from atmem_sdk.agent import EndpointError
from atmem_trainers.config import LoraConfig
from atmem_trainers.rl.config import VllmConfig
from atmem_trainers.rl.engines.vllm import VllmEngine
from atmem_trainers.rl.loop import train_str_grpo

GENERATE_PATH = "/inference/v1/generate"


@pytest.fixture
def start_server(monkeypatch, tmp_path):
    monkeypatch.setattr(tenacity.nap.time, "sleep", lambda _: None)
    servers = []
    with ExitStack() as stack:

        def start_fake_server(directory):
            servers.append(stack.enter_context(closing(FakeVllmServer(directory))))
            return servers[-1]

        yield start_fake_server
    # vllm_classes.py reads this file.
    (tmp_path / "traffic.json").write_text(json.dumps([e for s in servers for e in s.traffic]))


@pytest.fixture
def create_engine(tmp_path):
    return lambda *urls: VllmEngine(VllmConfig(urls=urls), 0.7, tmp_path / "vllm")


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=4)], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["text", "vision"])
def test_replies_come_from_the_newest_weights_at_the_right_temperature(
    request, start_server, create_engine, make_learner, make_requests, tmp_path, kind, lora
):
    directory = request.getfixturevalue(f"{kind}_model_directory")
    server, learner = start_server(directory), make_learner(directory, lora=lora)
    server.failed_resets = 2
    model, requests = learner.model, make_requests(learner.model.encoder, 1, max_tokens=6)
    for _ in range(2):
        with create_engine(server.url).serve_weights(learner) as generate:
            completions = generate(requests)
        pairs = list(zip(requests, completions, strict=True))
        samples = [
            model.encoder.append_reply_tokens(r.prompt, completion.tokens)
            for r, completion in pairs
        ]
        recomputed = model.compute_logprobs(
            samples, temperature=0.7, banned_ids=model.encoder.banned_ids
        )
        for completion, expected in zip(completions, recomputed, strict=True):
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert completion.cached_tokens == 16
        learner.step(samples, lambda _, logprobs: logprobs.sum(), 1)
    assert not server.adapters
    assert not (tmp_path / "vllm").exists()


def test_a_resumed_run_syncs_before_its_first_rollout_and_stores_no_password(
    start_server, make_config, finetuned_model
):
    changes = {"model": {"lora": {"rank": 4}}, "optimizer": {"learning_rate": 0.01}}
    train_str_grpo(make_config(**changes))
    server = start_server(finetuned_model)
    url = server.url.replace("//", "//ann:hunter2@")
    config = make_config(iterations=2, vllm={"urls": [url]}, **changes)
    train_str_grpo(config)
    assert not any(b"hunter2" in path.read_bytes() for path in config.output.rglob("*.json*"))
    assert server.get_request_paths()[:3] == [
        "/v1/load_lora_adapter",
        "/reset_prefix_cache",
        GENERATE_PATH,
    ]
    last = json.loads((config.output / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 2
    assert last["train/mismatch"] < 1e-4


def test_an_episode_stays_with_one_server_and_names_never_repeat(
    start_server, create_engine, make_learner, make_requests, text_model_directory, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    servers, learner = (
        [start_server(text_model_directory) for _ in range(2)],
        make_learner(text_model_directory, lora={}),
    )
    requests = make_requests(learner.model.encoder, 0, max_tokens=6)
    for batch in (requests, requests[1:]):
        with create_engine(*(server.url for server in servers)).serve_weights(learner) as generate:
            generate(batch)
    for server, episodes in zip(servers, ({0, 2, 4}, {1, 3, 5}), strict=True):
        generate_requests = [e["request"] for e in server.traffic if e["path"] == GENERATE_PATH]
        assert {request["sampling_params"]["seed"] for request in generate_requests} == episodes
        assert len({request["model"] for request in generate_requests}) == 2
        assert {exchange["key"] for exchange in server.traffic} == {"Bearer sesame"}


def test_a_server_that_restarted_or_holds_another_runs_weights_stops_the_run(
    start_server, create_engine, make_learner, make_requests, text_model_directory
):
    server, full = start_server(text_model_directory), make_learner(text_model_directory)
    requests = make_requests(full.model.encoder, 0)[:1]
    with create_engine(server.url).serve_weights(full) as generate:
        generate(requests)
    with (
        create_engine(server.url).serve_weights(
            make_learner(text_model_directory, lora={})
        ) as generate,
        pytest.raises(EndpointError, match="weights 'atmem-0-.*', not 'default'"),
    ):
        generate(requests)
    with create_engine(server.url).serve_weights(full) as generate:
        server.version = "default"
        with pytest.raises(EndpointError, match="weights 'default', not 'atmem-0-"):
            generate(requests)


def test_a_cache_that_will_not_reset_stops_the_run(
    start_server, create_engine, make_learner, text_model_directory
):
    server = start_server(text_model_directory)
    server.failed_resets = 99
    with pytest.raises(EndpointError, match="would not reset its prefix cache"):
        create_engine(server.url).serve_weights(make_learner(text_model_directory)).__enter__()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda response: response["prompt_token_ids"].pop(), "same model and image settings"),
        (lambda response: response["choices"][0].update(finish_reason="abort"), "abort"),
        (lambda response: response["choices"][0].update(logprobs=None), "logprobs"),
        (
            lambda response: response["choices"][0]["logprobs"]["content"].pop(),
            "one logprob for each",
        ),
    ],
)
def test_invalid_response_is_an_error(
    start_server, create_engine, make_learner, make_requests, text_model_directory, change, cause
):
    server, learner = start_server(text_model_directory), make_learner(text_model_directory)
    server.modify_response = lambda response: (change(response), response)[1]
    with (
        create_engine(server.url).serve_weights(learner) as generate,
        pytest.raises(EndpointError, match=cause),
    ):
        generate(make_requests(learner.model.encoder, 0)[:1])


def test_a_missing_endpoint_or_server_is_named_without_its_password(
    start_server, create_engine, make_learner, text_model_directory
):
    server, learner = start_server(text_model_directory), make_learner(text_model_directory)
    server.collective_rpc = None
    url = server.url.replace("//", "//ann:hunter2@")
    with pytest.raises(EndpointError, match=f"{server.url}/ answered /collective_rpc with 404"):
        create_engine(url).serve_weights(learner).__enter__()
    server.close()
    with pytest.raises(EndpointError, match=f"{server.url}/ did not answer"):
        create_engine(url).serve_weights(learner).__enter__()
