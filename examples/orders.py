"""A custom environment and a scripted teacher, which docs/own-environment.md uses for training."""

import random
import uuid

from atmem_sdk.agent import (
    Action,
    EpisodeSettings,
    ObservationConfig,
    Prompt,
    Reply,
    Screen,
    write_reply,
)

FRUITS = ["apple", "fig", "lime", "pear", "plum"]


class Orders:
    """Ship each order once. The shelf shows neither the orders nor what has been shipped."""

    max_steps = 8

    def __init__(self, seed: int) -> None:
        """Generate the orders from `seed` alone, since STR-GRPO runs each seed several times."""
        rng = random.Random(seed)
        self.ordered = rng.sample(FRUITS, rng.choice([1, 1, 2, 3]))
        self.shipped: list[str] = []
        # Some tasks need no memory, so that a model can learn when to leave it empty.
        self.is_single_order = len(self.ordered) == 1
        self.is_at_shelf = self.is_single_order
        self.goal = f"Ship one {self.ordered[0]}." if self.is_single_order else "Ship every order."
        self.identity = uuid.uuid4().hex

    def observe(self, *, screenshot: bool = False) -> Screen:
        if self.is_at_shelf:
            lines = [f"[{index}] button Ship {fruit}" for index, fruit in enumerate(FRUITS)]
            lines += [f"Shipped {fruit}" for fruit in self.shipped[-1:]]
        else:
            lines = ["[0] button Go to the shelf", *(f"Order: {fruit}" for fruit in self.ordered)]
        return Screen("\n".join(lines), size=(400, 800))

    def act(self, action: Action) -> str | None:
        """Perform `action`, or return a message that tells the model why it is invalid."""
        buttons = range(len(FRUITS) if self.is_at_shelf else 1)
        if action.action_type != "click" or action.index is None or action.index not in buttons:
            return "Click a button by its index."
        if self.is_at_shelf:
            self.shipped.append(FRUITS[action.index])
        self.is_at_shelf = True
        return None

    def score(self) -> float:
        return float(sorted(self.shipped) == sorted(self.ordered))

    def close(self) -> None:
        pass


class Teacher:
    """Reads the environment's state, but writes only what a model could infer from its prompt."""

    sight = ObservationConfig()

    def __init__(self, environment: Orders, settings: EpisodeSettings) -> None:
        self.environment = environment

    def reply(self, prompt: Prompt) -> Reply:
        environment = self.environment
        if not environment.is_at_shelf:
            add_update = {
                "add": [{"id": fruit, "values": {"fruit": fruit}} for fruit in environment.ordered]
            }
            return Reply(write_reply(add_update, "I noted the orders.", Action("click", index=0)))
        remaining = [fruit for fruit in environment.ordered if fruit not in environment.shipped]
        changes = {"finish": environment.shipped[-1:], "start": remaining[:1]}
        update = (
            None
            if environment.is_single_order
            else {key: ids for key, ids in changes.items() if ids}
        )
        if remaining:
            click = Action("click", index=FRUITS.index(remaining[0]))
            return Reply(write_reply(update, f"Ship the {remaining[0]}.", click))
        done = Action("status", goal_status="complete")
        return Reply(write_reply(update, "All is shipped.", done))
