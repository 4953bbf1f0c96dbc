"""Task memory for browser-use 1.x."""

from atmem_sdk import MissingExtra

try:
    from atmem_adapters.browser_use.agent import TaskMemory, with_memory
except ImportError as error:
    raise MissingExtra("browser-use") from error

__all__ = ["TaskMemory", "with_memory"]
