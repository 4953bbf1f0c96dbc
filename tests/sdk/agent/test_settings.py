import pytest

from atmem_sdk import AtmemError
from atmem_sdk.agent.settings import ServingConfig


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"new": 1, "format": 2}', "is from a newer release"),
        ('{"format": null}', "format: Input should be 1"),
        ('{"sight": {"text": false}}', "sight: .*needs text, a screenshot or both"),
        ("", "atmem.json: Invalid JSON"),
    ],
)
def test_invalid_serving_config_raises_with_cause(tmp_path, text, cause):
    (tmp_path / ServingConfig.FILENAME).write_text(text)
    with pytest.raises(AtmemError, match=cause):
        ServingConfig.from_file(tmp_path / ServingConfig.FILENAME)
