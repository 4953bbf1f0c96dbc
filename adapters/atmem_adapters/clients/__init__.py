"""Task memory for the OpenAI and Anthropic clients."""

from atmem_adapters.clients.transport import wrap

__all__ = ["wrap"]
