"""Deterministic rendering of a widget tree as a 720x1600 image."""

from atmem_datascope.phone.screenshot.widget_renderer import render_screenshot

__all__ = ["render_screenshot"]
