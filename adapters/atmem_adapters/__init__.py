"""Adapters between the task memory and outside systems. They translate and decide nothing."""
