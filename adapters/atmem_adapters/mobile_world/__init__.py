"""MobileWorld's tasks as environments."""

from atmem_sdk import MissingExtra

try:
    from atmem_adapters.mobile_world.environment import MobileWorld
except ImportError as error:
    raise MissingExtra("devices") from error

open_environment = MobileWorld.open

__all__ = ["MobileWorld", "open_environment"]
