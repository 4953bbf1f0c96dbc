"""Task memory for android_world's M3A and T3A agents, and its tasks as environments."""

from atmem_sdk import MissingExtra

try:
    from atmem_adapters.android_world.agents import ChatLlm, MemoryLlm, with_memory
    from atmem_adapters.android_world.environment import AndroidWorld
except ImportError as error:
    raise MissingExtra("devices") from error

open_environment = AndroidWorld.open

__all__ = ["AndroidWorld", "ChatLlm", "MemoryLlm", "open_environment", "with_memory"]
