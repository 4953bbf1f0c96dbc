"""Task memory for LangChain's `create_agent` and for a custom LangGraph `StateGraph`."""

from atmem_sdk import MissingExtra

try:
    import langchain.agents  # noqa: F401
except ImportError as error:
    raise MissingExtra("langgraph") from error

from atmem_adapters.langgraph.graph import TaskMemory
from atmem_adapters.langgraph.item_handler import LangGraphHandler
from atmem_adapters.langgraph.middleware import TaskMemoryMiddleware
from atmem_adapters.langgraph.task_reference import TaskReference, TaskState
from atmem_adapters.langgraph.thread_tasks import fork_task, latest_task, next_task

__all__ = [
    "LangGraphHandler",
    "TaskMemory",
    "TaskMemoryMiddleware",
    "TaskReference",
    "TaskState",
    "fork_task",
    "latest_task",
    "next_task",
]
