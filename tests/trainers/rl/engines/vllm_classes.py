"""Checks the traffic of test_vllm.py against vLLM's own classes. Run it where vLLM imports:

pytest tests/trainers/rl/engines/test_vllm.py --basetemp traffic
python tests/trainers/rl/engines/vllm_classes.py traffic
"""

import inspect
import json
import sys
from collections import Counter
from pathlib import Path

from vllm.entrypoints.scale_out.token_in_token_out.protocol import (
    GenerateRequest,
    GenerateTokensResponse,
)
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.v1.worker.gpu_worker import Worker


def assert_fields_parsed(sent, parsed):
    """Assert that each sent key was parsed, because the classes ignore unknown keys."""
    if isinstance(sent, dict):
        for key, value in sent.items():
            inner = {str(k): v for k, v in parsed.items()} if isinstance(parsed, dict) else None
            assert_fields_parsed(value, inner[key] if inner else getattr(parsed, key))
    elif isinstance(sent, list):
        for value, parsed_value in zip(sent, parsed, strict=True):
            assert_fields_parsed(value, parsed_value)
    else:
        assert sent == parsed, (sent, parsed)


CLASSES = {
    "/inference/v1/generate": {"request": GenerateRequest, "response": GenerateTokensResponse},
    "/v1/load_lora_adapter": {"request": LoadLoRAAdapterRequest},
    "/v1/unload_lora_adapter": {"request": UnloadLoRAAdapterRequest},
}
checked = Counter()
for file in {path.resolve() for path in Path(sys.argv[1]).glob("*/traffic.json")}:
    for exchange in json.loads(file.read_text()):
        for side, schema_class in CLASSES.get(exchange["path"], {}).items():
            assert_fields_parsed(exchange[side], schema_class.model_validate(exchange[side]))
            checked[schema_class.__name__] += 1
        if exchange["path"] == "/collective_rpc":
            method = getattr(Worker, exchange["request"]["method"])
            inspect.signature(method).bind(None, **exchange["request"]["kwargs"])
            checked[method.__qualname__] += 1
assert len(checked) == 5, checked
print(dict(checked))
