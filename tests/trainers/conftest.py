"""Tiny random models that need no download, and samples to train them on."""

import io
import multiprocessing

import numpy as np
import pytest
from PIL import Image

SENTENCE = "pay open read march invoice vendor amount list next save button folder note 12.50"
WORDS = SENTENCE.split()
CORPUS = [SENTENCE, '<task_memory>{"finish": ["a"]}</task_memory>\nReason: done\nAction: {}']
RUN_AS_MAIN_SOURCE = """
import os, runpy, sys
os.environ.update({name: str(value) for name, value in env.items()})
sys.argv = list(map(str, argv))
sys.path.append(os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="session")
def text_model_directory(tmp_path_factory):
    return _save_random_model("tiny-text", tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def vision_model_directory(tmp_path_factory):
    return _save_random_model("tiny-vl", tmp_path_factory.mktemp("vision"))


def _save_random_model(shape, directory):
    from atmem_trainers.random_models import random_model

    model = random_model(shape, CORPUS)
    # The initial weights are so small that positions and screenshots would have little effect.
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data *= 8
    model.network.save_pretrained(directory)
    model.encoder.save(directory)
    return directory


@pytest.fixture(scope="session")
def screenshot():
    def create_png(seed, size=(64, 96)):
        pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype="u1")
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    return create_png


@pytest.fixture(scope="session")
def make_samples(screenshot):
    """Steps that share prefixes at every depth: before, after and between screenshots."""

    def create_samples(encoder):
        samples = []
        for episode, step, image_seed, reply in [
            (0, 0, 0, "pay"),
            (0, 0, 0, "pay"),
            (0, 0, 0, "pay march"),
            (0, 0, 1, "pay"),
            (0, 1, 0, "open"),
            (0, 3, 2, "read note"),
            (1, 0, 1, "save"),
            (1, 2, 3, "next"),
        ]:
            parts = [{"type": "text", "text": " ".join([WORDS[episode], *WORDS[: 3 * step]])}]
            if encoder.processor:
                parts.append({"type": "image", "image": screenshot(image_seed)})
                if step == 3:
                    parts.append({"type": "image", "image": screenshot(9, (120, 40))})
            messages = [
                {"role": "system", "content": SENTENCE},
                {"role": "user", "content": parts},
            ]
            samples.append(
                encoder.append_reply_text(encoder.encode_prompt(messages), f"Reason: {reply}")
            )
        return samples

    return create_samples


@pytest.fixture
def run_script(free_port):
    """Return a function that runs a script on `ranks` processes and returns their exit codes.

    The processes are forked from one that has imported the trainers, because the import is slow.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["atmem_trainers.sft", "atmem_trainers.rl.loop"])
    processes = []

    def run_ranks(*argv, ranks=1, env=None):
        launch_variables = {
            "WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port,
        }
        launch_variables |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(ranks):
            rank_variables = (
                launch_variables | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            )
            script_globals = {"argv": argv, "env": rank_variables | (env or {})}
            processes.append(
                context.Process(target=exec, args=(RUN_AS_MAIN_SOURCE, script_globals))
            )
            processes[-1].start()
        for process in processes[-ranks:]:
            process.join(300)
        return [process.exitcode for process in processes[-ranks:]]

    yield run_ranks
    for process in processes:
        process.kill()
