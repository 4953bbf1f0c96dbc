import subprocess
import sys
from pathlib import Path

import pytest

from atmem_trainers.config import SftConfig, read_config
from atmem_trainers.errors import TrainingError

RECIPES = Path(__file__).parents[2] / "recipes" / "sft"
VALID_CONFIG = "data = 'données'\noutput = 'run'\n[model]\nname = 'base'\n"


def test_every_recipe_is_valid_and_has_a_unique_output():
    outputs = [read_config(path, SftConfig).output for path in RECIPES.glob("*.toml")]
    assert len(set(outputs)) == len(outputs) == 7


def test_config_with_bom_and_crlf_is_read(tmp_path):
    (path := tmp_path / "sft.toml").write_text(VALID_CONFIG, "utf-8-sig", newline="\r\n")
    assert read_config(path, SftConfig).data == Path("données")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CONFIG + "max_lenght = 9", "model.max_lenght: Extra inputs"),
        ("epochs = 0\nseed = -1\n" + VALID_CONFIG, "seed: .*; epochs: .*greater than 0"),
        (VALID_CONFIG + "[optimizer]\nlearning_rate = nan", "optimizer.learning_rate: .*finite"),
        (VALID_CONFIG.replace("base", "./run/model"), "would replace model.name"),
        ("data: directory", "as UTF-8 TOML: .*line 1"),
        ("data = " + "[" * 10_000, "as UTF-8 TOML"),
        ("", "output: Field required"),
    ],
    ids=range(7),
)
def test_invalid_config_error_names_the_key(tmp_path, text, message):
    (path := tmp_path / "sft.toml").write_text(text, "utf-8")
    with pytest.raises(TrainingError, match=message):
        read_config(path, SftConfig)


@pytest.mark.parametrize(
    ("text", "message"), [("", "Field required"), (VALID_CONFIG, "pip install 'atmem-sdk[train]'")]
)
def test_a_config_is_checked_without_torch(tmp_path, text, message):
    (path := tmp_path / "sft.toml").write_text(text, "utf-8")
    program = "import sys, atmem_sdk.cli.main as cli; sys.modules['torch'] = None; cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", program, "train", "sft", path], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr
