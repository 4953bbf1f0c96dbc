"""The shared parts of the Android benchmark clients: HTTP calls, a device pool and a base class."""

from atmem_sdk import MissingExtra

try:
    from atmem_adapters.devices.client import DeviceClient, DeviceError, InternalServerError
    from atmem_adapters.devices.environment import DeviceEnvironment, ScoreResponse
    from atmem_adapters.devices.pool import Pool
except ImportError as error:
    raise MissingExtra("devices") from error

__all__ = [
    "DeviceClient",
    "DeviceEnvironment",
    "DeviceError",
    "InternalServerError",
    "Pool",
    "ScoreResponse",
]
