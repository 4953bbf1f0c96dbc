"""A scripted policy that solves any recipe using only the prompt that a model would receive."""

from atmem_datascope.reference.policy import ReferencePolicy, open_policy

__all__ = ["ReferencePolicy", "open_policy"]
