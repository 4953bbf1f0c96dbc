"""The HTTP service and the inspector. Requires the `server` extra."""
