"""MiniWoB's pages as environments that run in Chromium."""

from atmem_sdk import MissingExtra

try:
    from atmem_adapters.miniwob.environment import MiniWob, open_environment
except ImportError as error:
    raise MissingExtra("miniwob") from error

__all__ = ["MiniWob", "open_environment"]
