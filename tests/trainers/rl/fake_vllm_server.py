"""A fake of `vllm serve`, written from vLLM 0.36's routers. It samples from a real model.

Like the real server it reads weights from the paths that it is sent, and after a sync it goes on
using what it has cached until the cache is reset. After a reload, an image that it has seen before
is fatal until the encoder cache is reset.
"""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from PIL import Image

from atmem_trainers.config import ModelConfig
from atmem_trainers.modeling.model import load_model

# Shared by all instances: transformers patches its own classes while it loads a model, and two
# loads at once can leave the patch in place for the rest of the process.
_MODEL_LOCK = threading.Lock()


class FakeVllmServer:
    def __init__(self, model_directory):
        self.model_directory = str(model_directory)
        self.loaded = self.cached = load_model(ModelConfig(name=self.model_directory))
        self.adapters, self.traffic = {}, []
        self.failed_resets, self.version = 0, "default"
        self.encoded, self.dropped = set(), set()
        self.modify_response = lambda response: response
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        self._http.fake_server = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def get_request_paths(self):
        return [exchange["path"] for exchange in self.traffic]

    def handle_request(self, path, body, key):
        route = getattr(self, path.rpartition("/")[2], None)
        with _MODEL_LOCK:
            status, response = (200, route(body)) if route else (404, {"detail": "Not Found"})
            self.traffic.append({"path": path, "request": body, "response": response, "key": key})
        return status, response

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.loaded = load_model(ModelConfig(name=body["kwargs"]["weights_path"]))
        self.dropped |= self.encoded
        return {"results": [None]}

    def reset_encoder_cache(self, _):
        self.encoded, self.dropped = set(), set()

    def update_weight_version(self, body):
        self.version = body["new_version"]
        return {"success": True, "new_version": self.version}

    def reset_prefix_cache(self, _):
        if self.failed_resets:
            self.failed_resets -= 1
            return {"success": False}
        self.cached = self.loaded
        return {"success": True}

    def load_lora_adapter(self, body):
        base = load_model(ModelConfig(name=self.model_directory)).network
        self.adapters[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
        return "Success"

    def unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]
        return "Success"

    def generate(self, body):
        network = self.adapters[body["model"]] if body["model"] else self.cached.network
        options, encoder = body["sampling_params"], self.cached.encoder
        prompt, pixels = self._expand_images(body["token_ids"], body["content_parts"])
        generator = torch.Generator().manual_seed(options["seed"])
        tokens, logprobs = [], []
        while len(tokens) < options["max_tokens"] and not {*tokens} & {*options["stop_token_ids"]}:
            ids = torch.tensor([prompt + tokens])
            token_type_inputs = (
                {"mm_token_type_ids": (ids == encoder.image_id).long()} if pixels else {}
            )
            with torch.no_grad():
                logits = network(input_ids=ids, **pixels, **token_type_inputs).logits[0, -1]
            for token, bias in options["logit_bias"].items():
                logits[int(token)] += bias
            distribution = (logits / options["temperature"]).log_softmax(0)
            tokens.append(int(distribution.exp().multinomial(1, generator=generator)))
            logprobs.append({"token_id": tokens[-1], "logprob": float(distribution[tokens[-1]])})
        choice = {
            "index": 0,
            "finish_reason": "stop" if tokens[-1] in options["stop_token_ids"] else "length",
            "token_ids": tokens,
            "logprobs": {"content": logprobs},
            "weight_versions": [{"version": self.version, "start": 0, "end": len(tokens)}],
        }
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": 16}}
        return self.modify_response(
            {"choices": [choice], "prompt_token_ids": prompt, "usage": usage}
        )

    def _expand_images(self, tokens, parts):
        if not parts:
            return tokens, {}
        encoder = self.cached.encoder
        pngs = [base64.b64decode(p["url"].removeprefix("data:image/png;base64,")) for p in parts]
        assert self.dropped.isdisjoint(pngs), "Encoder cache miss"
        self.encoded.update(pngs)
        images = [Image.open(io.BytesIO(png)) for png in pngs]
        pixels = encoder.processor(images=images, return_tensors="pt")
        sizes = iter((pixels["image_grid_thw"].prod(1) // 4).tolist())
        runs = ([token] * (next(sizes) if token == encoder.image_id else 1) for token in tokens)
        return [token for run in runs for token in run], dict(pixels)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        status, response = self.server.fake_server.handle_request(
            self.path, body, self.headers["Authorization"]
        )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass
