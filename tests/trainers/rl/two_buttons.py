"""An environment whose goal names one of two buttons. As a script, it trains on JSON configs."""

import os
import signal
import sys
import uuid

from PIL import Image

from atmem_sdk.agent import Screen


class TwoButtons:
    def __init__(self, seed):
        self.target_index = seed % 2
        self.goal = f"press {('left', 'right')[self.target_index]}"
        self.identity = uuid.uuid4().hex
        self.pressed = []
        self.closed = False

    def observe(self, *, screenshot=False):
        image = Image.new("RGB", (64, 96), (99 * self.target_index, 50 * len(self.pressed), 0))
        return Screen("pressed" if self.pressed else "ready", (64, 96), image)

    def act(self, action):
        self.pressed.append(action.index)

    def score(self):
        return float(self.pressed == [self.target_index])

    def close(self):
        self.closed = True


def open_world(_, *, seed, **__):
    if seed == int(os.environ.get("DIE_AT_SEED", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    return TwoButtons(seed)


if __name__ == "__main__":
    from atmem_trainers.rl.config import StrGrpoConfig
    from atmem_trainers.rl.loop import train_str_grpo

    for config in sys.argv[1:]:
        train_str_grpo(StrGrpoConfig.model_validate_json(config))
