"""Data synthesis, SFT and STR-GRPO, which train a model to use the task memory."""

from atmem_trainers.rl.advantages import group_advantages

__all__ = ["group_advantages"]
