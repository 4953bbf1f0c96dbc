"""Adds task memory to any GUI agent that gets its actions from a prompt-to-reply function."""

from atmem_adapters.gui.styles import AGENT_S, ANDROID_WORLD, MAI_UI, UI_TARS, Style
from atmem_adapters.gui.wrapper import with_memory

__all__ = ["AGENT_S", "ANDROID_WORLD", "MAI_UI", "UI_TARS", "Style", "with_memory"]
