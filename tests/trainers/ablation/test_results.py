from atmem_trainers.ablation.results import (
    FORMAT_VERSION,
    ModelResult,
    ScoredEpisode,
    format_tables,
)


def create_result(*rows):
    """Each row says whether memory was needed, was on, led to success and was used."""
    return ModelResult(
        FORMAT_VERSION, 2.0, 3.0, [ScoredEpisode("task", 0, *map(bool, row)) for row in rows]
    )


def test_each_column_counts_its_own_episodes_and_shows_the_range_of_seeds():
    off = (0, 0, 1, 0), (0, 0, 1, 0), (0, 0, 0, 0), (1, 0, 0, 0)
    first = create_result((0, 1, 1, 1), (0, 1, 1, 0), (1, 1, 1, 1), (1, 1, 0, 1), *off)
    second = create_result((0, 1, 1, 0), (0, 1, 1, 0), (1, 1, 1, 1), (1, 1, 1, 1), *off)
    lines = format_tables({"grpo": [first, second]}).splitlines()
    assert lines[2] == "| + GRPO | 87.5 (75.0 to 100.0) | 25.0 (0.0 to 50.0) | 100.0 | 66.7 | 0.0 |"
    assert lines[-1] == "| + GRPO | 2 | 3 |"
