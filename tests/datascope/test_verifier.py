"""Verifier metrics for incorrect episodes. Expected values are derived from the goals.

S_scope is 2 TP / (2 TP + FP + FN). With N expected changes, of which one target accounts for c, a
missed target gives 2(N-c) / (2(N-c) + c). A modified distractor or a duplicate gives 2N / (2N + 1).
A wrong value is both a false negative and a false positive, and gives (N-1) / N.
"""

from fractions import Fraction

import pytest

from atmem_datascope.environment import open_environment
from atmem_datascope.families import FAMILIES
from atmem_datascope.recipe import LEVELS
from atmem_datascope.world import build_world
from atmem_sdk.agent import Action

# At V1: one target missed, one change too many, one wrong value.
EXPECTED_S_SCOPE = {
    "CalendarFocusTracksRetroPlaylist": "4/5 6/7 2/3",
    "CalendarMeetingPrepAndNotify": "16/18 20/21 9/10",
    "CalendarTodayAlarmsInClock": "2/3 4/5 1/2",
    "CallLogContactTodoMarkorSync": "6/9 12/13 5/6",
    "CallLogTopContactsFavorite": "24/25 26/27 12/13",
    "ChromeInviteCodeAndSmsSend": "4/5 6/7 2/3",
    "ExpensePurgeHousingFoodLogMarkor": "8/10 12/13 5/6",
    "FilesClosedProjectContactDelete": "2/3 4/5 1/2",
    "FilesDatedReimburseTxtToExpense": "4/5 6/7 2/3",
    "FilesPartyMenuRecipesToBroccoli": "2/3 4/5 1/2",
    "FilesSetlistExportRetroM3u": "12/14 16/17 7/8",
    "FilesWorkEventsToCalendar": "4/5 6/7 2/3",
    "FilesWorkMergeToMarkorCsv": "4/5 6/7 2/3",
    "GalleryImageListToMarkor": "6/7 8/9 3/4",
    "GalleryVlcArtistPlaylistsFromImages": "2/3 4/5 1/2",
    "MarkorTaskAssignmentDistribute": "2/3 4/5 1/2",
    "RecipeNutFreePurgeLogMarkor": "20/22 24/25 11/12",
    "RetroLightMusicPartyMarkorSms": "6/8 10/11 4/5",
    "SmsAgentPhoneToMarkorTxt": "6/7 8/9 3/4",
    "SmsAlbumQueueRetroMarkor": "4/6 8/9 3/4",
    "SmsColleagueTripReimburseToExpense": "0 2/3 0",
    "SmsDavidBugfixToCalendar": "4/5 6/7 2/3",
    "SmsDavidClientsToContacts": "4/5 6/7 2/3",
    "SmsDavidTodoToTasks": "0 2/3 0",
    "SmsExpenseAuditAndReport": "4/5 6/7 2/3",
    "SmsFamilyRecipeToBroccoli": "2/3 4/5 1/2",
    "SmsFriendRecommendationsVlcPlaylists": "2/3 4/5 1/2",
    "SmsPotluckRecipeBroccoliCalendar": "8/9 10/11 4/5",
    "SmsStockDataToMarkorCsv": "2/3 4/5 1/2",
    "SmsWorkPlanToMarkorTodo": "0 4/5 1/2",
    "SmsWorkoutPlaylistRetroMarkor": "0 4/5 1/2",
    "VlcPlaylistsToMarkorMdFiles": "2/3 4/5 1/2",
}
parametrize_family = pytest.mark.parametrize("family", FAMILIES)


def assert_fails(environment, family, column_index, *, wrong=0, duplicates=0):
    measures = environment.measures()
    assert measures.s_scope == pytest.approx(
        float(Fraction(EXPECTED_S_SCOPE[family].split()[column_index]))
    )
    assert (measures.sr, measures.wrong, measures.duplicates) == (0, wrong, duplicates)
    assert environment.score() == 0


def find_changed_record(environment):
    """Return the table path, ID and values of a written record, or else of a deleted one."""
    before, after = environment.world.data, environment.phone.data
    for new, old in ((after, before), (before, after)):
        for table_path, records in new.items():
            for record_id, values in records.items():
                if old.get(table_path, {}).get(record_id) != values:
                    return table_path, record_id, values
    raise AssertionError("nothing changed")


def set_record(environment, table_path, record_id, values):
    records = environment.phone.data[table_path] | {record_id: values}
    environment.phone.data[table_path] = {
        record_id: values for record_id, values in records.items() if values
    }


@parametrize_family
def test_doing_nothing_scores_zero(family):
    for level in LEVELS:
        measures = open_environment(f"{family}:{level}", seed=0).measures()
        assert (measures.sr, measures.s_prog, measures.s_scope) == (0, 0, 0)


@parametrize_family
def test_missing_one_target_fails(family, solve_task):
    world = build_world(FAMILIES[family], "V1", 0)
    target = str(
        world.data[world.required_reads[-1].table_path][world.required_reads[-1].record_id]
    )

    def skip_one_target(task):
        for item in list(task.state.items.values()):
            if item.id.split(": ", 1)[-1] in target and "do" not in item.values:
                task.skip(item.id, reason="to miss it")

    environment, _ = solve_task(f"{family}:V1", on_step=skip_one_target)
    assert_fails(environment, family, 0)
    assert environment.measures().s_prog < 1


@parametrize_family
def test_modifying_one_distractor_fails(family, solve_task):
    environment, _ = solve_task(f"{family}:V1")
    world = environment.world
    # Some families have no distractor.
    filler_record = ("Contacts", next(iter(world.data["Contacts"])))
    set_record(environment, *(world.distractors or [filler_record])[0], None)
    assert_fails(environment, family, 1, wrong=1)


@parametrize_family
def test_one_wrong_value_fails(family, solve_task):
    environment, _ = solve_task(f"{family}:V1")
    table_path, record_id, values = find_changed_record(environment)
    title_field = environment.world.recipe.get_table(table_path).title_field
    set_record(
        environment, table_path, record_id, values | {title_field: values[title_field] + "x"}
    )
    assert_fails(environment, family, 2, wrong=1)
    assert environment.measures().s_prog < 1


@parametrize_family
def test_one_duplicate_fails(family, solve_task):
    environment, _ = solve_task(f"{family}:V1")
    table_path, record_id, _ = find_changed_record(environment)
    records = environment.phone.data[table_path]
    set_record(
        environment, table_path, 10**6, records.get(record_id) or next(iter(records.values()))
    )
    assert_fails(environment, family, 1, duplicates=1)


def test_an_app_that_is_read_counts_once_its_targets_have_been_on_screen(solve_task):
    _, trajectory = solve_task("FilesDatedReimburseTxtToExpense:V1")
    environment = open_environment("FilesDatedReimburseTxtToExpense:V1", seed=0)
    progress = []
    for step in trajectory.steps[:-1]:
        environment.act(step.action)
        progress.append(environment.measures().s_prog)
    # Open Files, the folder, one file, back, and the other. The last step saves the last expense.
    assert progress == [0] * 4 + [0.5] * (len(progress) - 5) + [1]


def test_a_record_that_is_deleted_and_typed_in_again_is_no_change(solve_task):
    environment, _ = solve_task("SmsDavidTodoToTasks:V1")
    record_id, values = next(iter(environment.world.data["Tasks"].items()))
    set_record(environment, "Tasks", record_id, None)
    set_record(environment, "Tasks", 10**6, values)
    assert environment.score() == 1


def test_an_answer_counts_only_where_one_is_asked_for(solve_task):
    for name, score in (("AddTask", 1), ("AskTaskDue", 0)):
        environment, _ = solve_task(name)
        environment.act(Action("answer", text="All done"))
        assert environment.score() == score
