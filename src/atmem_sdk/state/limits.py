"""Size limits. Input that exceeds one is refused."""

MAX_ITEMS = 1_000_000
"""Items in a task, and likewise sources."""
MAX_ITEM_BYTES = 4 * 2**20
"""One item's values, as JSON."""
MAX_UPDATE_BYTES = 256 * 2**20
"""One update, as JSON."""
MAX_DEPTH = 64
"""Lists and objects nested in an item's values."""
MAX_FIELDS = 1_000
MAX_CONSTRAINTS = 1_000
MAX_NAME_CHARS = 512
"""An ID, or the name of a field, source, task or idempotency key."""
MAX_NAMESPACE_CHARS = 128
"""A namespace and a task name must fit into one Postgres index row, in any alphabet."""
MAX_TEXT_CHARS = 100_000
"""A goal, constraint or reason."""
MAX_RESULT_BYTES = 2**20
"""The result of one attempt, as JSON."""
MAX_TOOLS = 100
"""Tools bound to one task."""
MAX_DURATION_SECONDS = 365 * 86_400
"""A lease or a backoff."""
MAX_VERSION = 2**62
"""A task's version or a fencing token, so that it fits into a 64-bit column."""
MAX_REPLY_CHARS = 8_000_000
"""A model's reply."""
