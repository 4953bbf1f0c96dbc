"""Imports one of LangGraph's savers and makes a first `put`."""

import sys
from typing import Any

from langgraph.checkpoint.base import empty_checkpoint

Saver: Any
if sys.argv[1].startswith("postgresql"):
    from langgraph.checkpoint.postgres import PostgresSaver as Saver
else:
    from langgraph.checkpoint.sqlite import SqliteSaver as Saver

with Saver.from_conn_string(sys.argv[1]) as saver:
    saver.setup()
    channels = {
        "channel_values": {"items": {"SH-1": {"grams": 1}}},
        "channel_versions": {"items": 1},
    }
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    saver.put(config, {**empty_checkpoint(), **channels}, {}, {"items": 1})
