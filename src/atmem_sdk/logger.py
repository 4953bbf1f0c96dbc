"""The SDK's logger. Its messages never contain an item's ID or values."""

import logging

logger = logging.getLogger("atmem_sdk")
