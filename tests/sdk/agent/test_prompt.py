import hashlib
import sys

import pytest
from PIL import Image

from atmem_sdk import MissingExtra
from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_sdk.agent.prompt import build_system_prompt, encode_png


# Released models were trained on these prompts. The digests are SHA-256 prefixes of the prompt
# with memory off, with the delta dialect and with the snapshot dialect.
@pytest.mark.parametrize(
    ("text", "screenshot", "coordinates", "max_side", "expected_digests"),
    [
        (True, False, "pixels", None, "30f3c6a8b8cb 807ab783fc14 6eb14364bcde"),
        (True, False, "pixels", 400, "30f3c6a8b8cb 807ab783fc14 6eb14364bcde"),
        (True, False, "thousandths", None, "30f3c6a8b8cb 807ab783fc14 6eb14364bcde"),
        (True, False, "thousandths", 400, "30f3c6a8b8cb 807ab783fc14 6eb14364bcde"),
        (False, True, "pixels", None, "77ea9b4d1be9 d735d03be617 77e2c219651c"),
        (False, True, "pixels", 400, "4b16b0395e90 cc1d164d292e 295caf061c01"),
        (False, True, "thousandths", None, "64bdb2c563db de94bc7fa7b8 c2d4539fbd34"),
        (False, True, "thousandths", 400, "64bdb2c563db de94bc7fa7b8 c2d4539fbd34"),
        (True, True, "pixels", None, "06c08d9ee6f4 67a0a12571de 70fc91fad076"),
        (True, True, "pixels", 400, "c0f5391a3b68 a471b575a693 eb6e943813b9"),
        (True, True, "thousandths", None, "4c54b35bd0c1 cb6d92ae7b3c c0f9e1b71d7c"),
        (True, True, "thousandths", 400, "4c54b35bd0c1 cb6d92ae7b3c c0f9e1b71d7c"),
    ],
)
def test_system_prompt_matches_released_text(
    text, screenshot, coordinates, max_side, expected_digests
):
    config = ObservationConfig(
        text=text, screenshot=screenshot, coordinates=coordinates, max_side=max_side
    )
    prompts = [
        build_system_prompt(EpisodeSettings(dialect=dialect), config, (720, 1600), is_memory_on)
        for dialect, is_memory_on in [("delta", False), ("delta", True), ("snapshot", True)]
    ]
    digests = [hashlib.sha256(prompt.encode()).hexdigest()[:12] for prompt in prompts]
    assert digests == expected_digests.split()


def test_encoding_without_pillow_names_screenshots_extra(monkeypatch):
    screenshot = Image.new("RGB", (2, 2))
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(MissingExtra, match=r"atmem-sdk\[screenshots\]"):
        encode_png(screenshot, (1, 1))
