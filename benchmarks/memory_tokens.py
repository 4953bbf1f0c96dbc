"""Token cost of each memory format, on the same DataScope V3 trajectories.

The reference policy runs each family once in the delta dialect. Every step is then rewritten as a
snapshot and as a todo list. The snapshots run through the real episode loop, which must pass the
task with the same actions.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace
from transformers import AutoTokenizer

from atmem_datascope.environment import open_environment
from atmem_datascope.families import FAMILIES
from atmem_datascope.reference import open_policy
from atmem_sdk import Memory
from atmem_sdk.agent import (
    PAPER,
    Episode,
    EpisodeSettings,
    ObservationConfig,
    Prompt,
    Reply,
    Step,
    run_episode,
)
from atmem_sdk.agent.prompt import build_system_prompt
from atmem_sdk.protocol import as_snapshot, read_view, scan
from benchmarks.context import BenchmarkContext, Metrics

TOKENIZER, SEED = "HuggingFaceTB/SmolLM2-135M-Instruct", 0
MEMORY_FORMATS = ("delta", "snapshot, each step", "snapshot, on change", "todo list")
SYSTEM_PROMPT_FORMAT = "delta, view in the system prompt"
_TODO_STATUS = {"unread": "pending", "remaining": "pending", "started": "in_progress"}


def encode_compact_json(data: object) -> str:
    return json.dumps(data, separators=(",", ":"), ensure_ascii=False)


def format_memory_block(data: object) -> str:
    return f"<task_memory>{encode_compact_json(data)}</task_memory>"


def run_reference_policy(family: str, seed: int, memory: Memory) -> list[Step]:
    environment = open_environment(f"{family}:V3", seed=seed)
    trajectory = run_episode(environment, open_policy(environment), memory.task(f"{family} delta"))
    assert trajectory.success, family
    for step in trajectory.steps:
        assert step.action and step.action.action_type != "wait" and not step.message, family
    return trajectory.steps


def replay_as_snapshots(
    family: str, seed: int, memory: Memory, steps: Sequence[Step]
) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    """Yield each step's prompt under the paper's settings, and the snapshot after that step."""
    environment = open_environment(f"{family}:V3", seed=seed)
    episode = Episode(environment, memory.task(f"{family} snapshot"), settings=PAPER)
    for step in steps:
        prompt, scanned = episode.prompt(), scan(step.reply.text)
        view = read_view(prompt.view or "")
        snapshot = as_snapshot(view, json.loads(scanned.body() or "{}"))
        replayed_step = episode.advance(Reply(f"{format_memory_block(snapshot)}\n{scanned.text()}"))
        assert replayed_step.action == step.action and not view.omitted_count, family
        yield prompt, snapshot
    assert episode.trajectory().success, family


def convert_to_todos(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Return minimal arguments for a `write_todos` tool.

    Each value occurs once, and field names, constraints and reasons are omitted.
    """
    lines = [(f"Read {source['id']}", source["status"]) for source in snapshot["sources"]]
    for item in snapshot["items"]:
        values = [str(value) for value in item["values"].values() if str(value) not in item["id"]]
        lines.append((", ".join([item["id"], *values]), item["status"]))
    todos = [
        {"content": text, "status": _TODO_STATUS.get(status, "completed")} for text, status in lines
    ]
    return {"todos": todos}


class TokenCounter:
    def __init__(self, name: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, model_max_length=10**6)

    def count_output_tokens(self, texts: list[str]) -> int:
        return sum(map(len, self._tokenize_texts(texts)))

    def count_input_tokens(self, prompts: list[Prompt]) -> tuple[int, int]:
        """Return the total token count, and the count in each prompt's cacheable prefix."""
        chats = [prompt.messages() for prompt in prompts]
        token_ids = self._tokenize_texts(
            self._tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        )
        prefix_lengths = (sum(takewhile(bool, map(eq, *pair))) for pair in pairwise(token_ids))
        return sum(map(len, token_ids)), sum(prefix_lengths)

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        return list(self._tokenizer(texts, add_special_tokens=False)["input_ids"])


def count_family_tokens(
    family: str, seed: int, memory: Memory, token_counter: TokenCounter
) -> Counter[tuple[str, str]]:
    steps = run_reference_policy(family, seed, memory)
    paper_prompts, snapshots = zip(*replay_as_snapshots(family, seed, memory, steps), strict=True)
    bodies = [scan(step.reply.text).body() for step in steps]
    todos = [encode_compact_json(convert_to_todos(snapshot)) for snapshot in snapshots]
    previous_todos = ['{"todos":[]}', *todos[:-1]]
    system_without_memory = build_system_prompt(
        EpisodeSettings(), ObservationConfig(), (0, 0), False
    )
    outputs_by_format = (
        [f"<task_memory>{body}</task_memory>" for body in bodies if body],
        [format_memory_block(snapshot) for snapshot in snapshots],
        [
            format_memory_block(snapshot)
            for snapshot, body in zip(snapshots, bodies, strict=True)
            if body
        ],
        [new for old, new in zip(previous_todos, todos, strict=True) if new != old],
    )
    prompts_by_format = (
        [step.prompt for step in steps],
        list(paper_prompts),
        [replace(prompt, view_in_system=False) for prompt in paper_prompts],
        [
            replace(step.prompt, system=system_without_memory, view=old)
            for step, old in zip(steps, previous_todos, strict=True)
        ],
    )
    counts = Counter({("", "steps"): len(steps), ("", "items"): len(snapshots[-1]["items"])})
    for memory_format, texts, prompts in zip(
        MEMORY_FORMATS, outputs_by_format, prompts_by_format, strict=True
    ):
        counts[memory_format, "output"] = token_counter.count_output_tokens(texts)
        counts[memory_format, "input"], counts[memory_format, "cacheable"] = (
            token_counter.count_input_tokens(prompts)
        )
    system_prompt_counts = token_counter.count_input_tokens(
        [replace(step.prompt, view_in_system=True) for step in steps]
    )
    counts[SYSTEM_PROMPT_FORMAT, "input"], counts[SYSTEM_PROMPT_FORMAT, "cacheable"] = (
        system_prompt_counts
    )
    counts[SYSTEM_PROMPT_FORMAT, "output"] = counts["delta", "output"]
    return counts


def compute_output_ratio(counts: Counter[tuple[str, str]], memory_format: str) -> float:
    return counts[memory_format, "output"] / counts["delta", "output"]


def measure_token_usage(context: BenchmarkContext) -> Metrics:
    token_counter, names = (
        TokenCounter(TOKENIZER),
        list(FAMILIES)[: context.scale_count(len(FAMILIES), 1)],
    )
    with Memory(":memory:") as memory:
        family_counts = [count_family_tokens(name, SEED, memory, token_counter) for name in names]
    total = sum(family_counts, Counter[tuple[str, str]]())
    longest = max(family_counts, key=lambda counts: counts["", "steps"])
    counts_by_format = {
        memory_format: {
            kind: total[memory_format, kind] for kind in ("output", "input", "cacheable")
        }
        | {
            "ratios": [
                round(compute_output_ratio(counts, memory_format), 2) for counts in family_counts
            ],
            "longest": longest[memory_format, "output"],
        }
        for memory_format in (*MEMORY_FORMATS, SYSTEM_PROMPT_FORMAT)
    }
    sizes = {size: [counts["", size] for counts in family_counts] for size in ("items", "steps")}
    return {"families": names, **sizes, "ways": counts_by_format}
