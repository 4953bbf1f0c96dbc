"""The registry of benchmarks. Each is a function from a `BenchmarkContext` to its `Metrics`."""

from typing import NamedTuple


class BenchmarkSpec(NamedTuple):
    """Where a benchmark is defined, and when it runs.

    Attributes:
        function_path: `module:function` within this package. It is imported only when it runs.
        is_slow: Whether a full-size run includes the benchmark only if it is named.
        runs_in_smoke_test: Whether `--tiny` includes the benchmark by default, as in CI.
    """

    function_path: str
    is_slow: bool = False
    runs_in_smoke_test: bool = True


SUITE = {
    "write": BenchmarkSpec("write_latency:measure_writes"),
    "item_tools": BenchmarkSpec("item_tools:measure_item_tools"),
    "mark": BenchmarkSpec("langgraph_comparison:measure_finish"),
    "load": BenchmarkSpec("langgraph_comparison:measure_load"),
    "add": BenchmarkSpec("langgraph_comparison:measure_add"),
    "disk": BenchmarkSpec("langgraph_comparison:measure_disk_usage"),
    "view": BenchmarkSpec("view_latency:measure_views"),
    "agent": BenchmarkSpec("agent_step:measure_agent_steps"),
    "relay": BenchmarkSpec("proxy_latency:measure_added_latency"),
    "litellm": BenchmarkSpec(
        "proxy_latency:compare_with_litellm", is_slow=True, runs_in_smoke_test=False
    ),
    "matrix": BenchmarkSpec("interface_latency:measure_interfaces"),
    "start": BenchmarkSpec("fresh_process:measure_startup"),
    "memory": BenchmarkSpec("fresh_process:measure_memory_usage"),
    "tokens": BenchmarkSpec("memory_tokens:measure_token_usage"),
    "phone": BenchmarkSpec("phone_step:measure_phone_steps"),
    "soak": BenchmarkSpec("soak:run_soak_test", is_slow=True),
    "sft": BenchmarkSpec("sft:measure_sft", is_slow=True),
    "str_grpo": BenchmarkSpec("str_grpo:measure_str_grpo", is_slow=True),
    "gpu": BenchmarkSpec("gpu:measure_gpu_targets", is_slow=True),
}
