"""Typed, durable task memory for agents."""

from atmem_sdk.aio import AsyncMemory, AsyncTask
from atmem_sdk.errors import (
    AtmemError,
    DamagedLog,
    EndpointError,
    EnvironmentGone,
    MissingExtra,
    NoUsableReply,
    PermanentItemError,
    Refused,
    RetryableItemError,
    StoreError,
    TaskNotFound,
)
from atmem_sdk.memory import Memory
from atmem_sdk.protocol import instructions, tool_instructions, tool_schema
from atmem_sdk.runtime.agent_handler import AgentHandler, skip_item
from atmem_sdk.runtime.attempts import ToolNotice
from atmem_sdk.runtime.report import RunReport
from atmem_sdk.state import Item, RetryPolicy, State, Update
from atmem_sdk.task import ObserveResult, Task

__all__ = [
    "AgentHandler",
    "AsyncMemory",
    "AsyncTask",
    "AtmemError",
    "DamagedLog",
    "EndpointError",
    "EnvironmentGone",
    "Item",
    "Memory",
    "MissingExtra",
    "NoUsableReply",
    "ObserveResult",
    "PermanentItemError",
    "Refused",
    "RetryPolicy",
    "RetryableItemError",
    "RunReport",
    "State",
    "StoreError",
    "Task",
    "TaskNotFound",
    "ToolNotice",
    "Update",
    "instructions",
    "skip_item",
    "tool_instructions",
    "tool_schema",
]
