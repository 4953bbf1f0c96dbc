from atmem_trainers.data.batching import build_batches


def test_epoch_contains_each_step_once_in_shuffled_runs():
    episodes = [list(range(start, start + 10)) for start in range(0, 50, 10)]
    batches = build_batches(episodes, 8, 2, (0, 0))
    shuffled_steps = [step for batch in batches for step in batch]
    assert [len(batch) for batch in batches] == [8] * 6 + [2]
    assert shuffled_steps != sorted(shuffled_steps) == list(range(50))
    assert shuffled_steps[1::2] == [step + 1 for step in shuffled_steps[::2]]
    assert batches == build_batches(episodes, 8, 2, (0, 0)) != build_batches(episodes, 8, 2, (0, 1))
