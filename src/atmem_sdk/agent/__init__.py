"""The episode loop, and the environment and policy protocols that it uses."""

from atmem_sdk.agent.action import Action, split_reply_segments, write_reply
from atmem_sdk.agent.environment import Environment, Screen, open_environment
from atmem_sdk.agent.episode import Ending, Episode, Step, Trajectory, run_episode
from atmem_sdk.agent.model import ModelPolicy
from atmem_sdk.agent.policy import Policy, Reply
from atmem_sdk.agent.prompt import Prompt, Turn
from atmem_sdk.agent.settings import PAPER, EpisodeSettings, ObservationConfig
from atmem_sdk.errors import EndpointError, EnvironmentGone, PromptTooLong

__all__ = [
    "PAPER",
    "Action",
    "Ending",
    "EndpointError",
    "Environment",
    "EnvironmentGone",
    "Episode",
    "EpisodeSettings",
    "ModelPolicy",
    "ObservationConfig",
    "Policy",
    "Prompt",
    "PromptTooLong",
    "Reply",
    "Screen",
    "Step",
    "Trajectory",
    "Turn",
    "open_environment",
    "run_episode",
    "split_reply_segments",
    "write_reply",
]
