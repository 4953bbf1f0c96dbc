"""Recovery from one fault at each step, on tasks that together use every kind of operation."""

import random

import pytest

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.reference import open_policy
from atmem_sdk.agent import Action, Episode, EpisodeSettings, Reply

SPECS = [
    "FilesDatedReimburseTxtToExpense",
    "FilesClosedProjectContactDelete",
    "FilesPartyMenuRecipesToBroccoli",
    "SmsExpenseAuditAndReport",
    "GalleryVlcArtistPlaylistsFromImages",
    "AddContact",
    "MoveEvent",
    "TextTwoPeople",
    "ExportVideoPlaylist",
    "AskSongYear",
]


def inject_wrong_tap(episode, environment, reply_text, choose):
    index = choose(
        [
            widget_index
            for widget_index, widget in enumerate(environment.phone.tree.widgets)
            if widget.tap
        ]
    )
    episode.advance(
        Reply(
            reply_text.rpartition("Action:")[0]
            + f'Action: {{"action_type": "click", "index": {index}}}'
        )
    )


def inject_malformed_update(episode, environment, reply_text, choose):
    assert episode.advance(
        Reply("<task_memory>{]</task_memory>\n" + reply_text[reply_text.index("Reason:") :])
    ).refusal


def restart_after_the_action(episode, environment, reply_text, choose):
    episode.advance(Reply(reply_text))
    environment.act(Action("wait"))
    return True


def restart_before_the_action(episode, environment, reply_text, choose):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "act", lambda action: None)
        episode.advance(Reply(reply_text))
    return True


@pytest.mark.parametrize(
    "inject_fault",
    [
        inject_wrong_tap,
        inject_malformed_update,
        restart_after_the_action,
        restart_before_the_action,
    ],
)
@pytest.mark.parametrize("spec", SPECS)
def test_policy_recovers_from_a_fault_at_any_step(spec, inject_fault, solve_task, create_task):
    solved_environment, trajectory = solve_task(spec)
    choose = random.Random(spec).choice
    for step_index in [*range(len(trajectory.steps))] * (
        3 if inject_fault is inject_wrong_tap else 1
    ):
        environment, task = PhoneEnvironment(solved_environment.world), create_task()
        settings = EpisodeSettings(dialect=choose(["delta", "snapshot"]))
        episode = Episode(environment, task, settings=settings)
        policy = open_policy(environment, settings)
        for _ in range(step_index):
            episode.advance(policy.reply(episode.prompt()))
        should_restart = inject_fault(
            episode, environment, policy.reply(episode.prompt()).text, choose
        )
        if should_restart and not episode.done:
            episode = Episode(environment, task, settings=settings)
        while not episode.done:
            episode.advance(policy.reply(episode.prompt()))
        assert episode.trajectory().success, f"after a fault at step {step_index + 1}"
