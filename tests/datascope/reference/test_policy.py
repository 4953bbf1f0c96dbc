import pytest

from atmem_datascope.environment import open_environment
from atmem_datascope.families import FAMILIES
from atmem_datascope.recipe import LEVELS
from atmem_datascope.reference import ReferencePolicy, open_policy
from atmem_datascope.templates import TEMPLATES
from atmem_sdk import AtmemError
from atmem_sdk.agent import PAPER, Episode, EpisodeSettings


def assert_solved_without_errors(environment, trajectory):
    measures = environment.measures()
    assert (trajectory.ending, measures.sr, measures.s_prog, measures.s_scope) == ("done", 1, 1, 1)
    assert not any(step.refusal or step.message for step in trajectory.steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_memory_policy_solves_every_level_on_five_seeds(family, solve_task):
    for level in LEVELS:
        for seed in range(5):
            assert_solved_without_errors(*solve_task(f"{family}:{level}", seed))


@pytest.mark.parametrize(
    "settings",
    [PAPER.model_dump(exclude={"max_steps"}), {"budget": 200, "history": 1}],
    ids=["paper", "small"],
)
def test_policy_solves_every_family_under_other_settings(settings, solve_task):
    for family in FAMILIES:
        assert_solved_without_errors(*solve_task(f"{family}:V2", **settings))


@pytest.mark.parametrize("name", TEMPLATES)
def test_policy_solves_a_template_and_uses_memory_only_if_that_is_needed(name, solve_task):
    for seed, level in enumerate(LEVELS):
        environment, trajectory = solve_task(
            f"{name}:{level}", seed, dialect="snapshot" if level == "V2" else "delta"
        )
        assert_solved_without_errors(environment, trajectory)
        has_memory_update = any("<task_memory>" in step.reply.text for step in trajectory.steps)
        assert has_memory_update == TEMPLATES[name].needs_memory


def test_policy_reply_depends_on_the_prompt_alone(solve_task):
    family = FAMILIES["SmsAlbumQueueRetroMarkor"]
    _, trajectory = solve_task(f"{family.name}:V2")
    for step in reversed(trajectory.steps):
        assert ReferencePolicy(family).reply(step.prompt) == step.reply


def test_without_memory_policy_writes_no_block_repeats_nothing_and_solves_most_small_tasks(
    solve_task,
):
    runs = [solve_task(f"{family}:V1", memory=False) for family in FAMILIES]
    assert not any("<task_memory>" in step.reply.text for _, run in runs for step in run.steps)
    assert not any(environment.measures().duplicates for environment, _ in runs)
    assert sum(run.score for _, run in runs) > 24


def test_missing_clue_ends_the_episode_as_gave_up(create_task):
    environment = open_environment("SmsAlbumQueueRetroMarkor", seed=0)
    environment.phone.data["Messages"] = {}
    episode, policy = (
        Episode(environment, create_task()),
        open_policy(environment, EpisodeSettings()),
    )
    while not episode.done:
        episode.advance(policy.reply(episode.prompt()))
    assert episode.trajectory().ending == "gave_up"


def test_policy_refuses_another_familys_goal_and_another_environment(solve_task):
    _, trajectory = solve_task("AddTask")
    with pytest.raises(AtmemError, match="needs a goal of AddBook"):
        ReferencePolicy(TEMPLATES["AddBook"]).reply(trajectory.steps[0].prompt)
    with pytest.raises(AtmemError, match="only in a datascope environment"):
        open_policy(object(), EpisodeSettings())
