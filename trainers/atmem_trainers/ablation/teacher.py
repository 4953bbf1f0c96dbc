"""A scripted teacher for the micro suite, which sometimes uses memory unnecessarily."""

from collections.abc import Iterator
from random import Random
from typing import Any

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.micro_suite import STAFF_NAMES, TEAM_NAMES
from atmem_datascope.phone.device import ANSWER_TABLE_PATH
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.reference.screen_parser import ParsedScreen
from atmem_sdk import Task
from atmem_sdk.agent import Action, ObservationConfig, Prompt, Reply, run_episode, write_reply
from atmem_trainers.ablation.instances import FIRST_TRAIN_SEED, SETTINGS, open_instance
from atmem_trainers.synthesis.demonstration import Demonstration, convert_recorded_run

UNNECESSARY_MEMORY_RATE = 0.5
"""With memory on, the probability that the teacher uses it on a task that does not need it."""
MEMORY_OFF_RATE = 0.25
"""The probability that such a task runs with memory off, so that the data has those prompts."""


def create_demonstration(seed: int, task: Task[Any]) -> Demonstration:
    """Return one verified episode. The teacher's random choices are independent of the task."""
    environment, random = open_instance(seed), Random(f"teacher:{seed}")
    needs_memory = environment.world.recipe.needs_memory
    memory_on = needs_memory or random.random() >= MEMORY_OFF_RATE
    uses_memory = needs_memory or (memory_on and random.random() < UNNECESSARY_MEMORY_RATE)
    teacher = OracleTeacher(environment, uses_memory=uses_memory)
    trajectory = run_episode(environment, teacher, task if memory_on else None, settings=SETTINGS)
    return convert_recorded_run(trajectory, "train" if seed >= FIRST_TRAIN_SEED else "validation")


class OracleTeacher:
    """Reads answers from the world. Its reasons contain no values, so neither does the history."""

    sight = ObservationConfig()

    def __init__(self, environment: PhoneEnvironment, *, uses_memory: bool) -> None:
        self._environment, self._world, self._uses_memory = (
            environment,
            environment.world,
            uses_memory,
        )
        self._update: dict[str, Any] = {}
        self._script = self._iter_steps()

    def reply(self, prompt: Prompt) -> Reply:
        reason, action = next(self._script)
        update, self._update = self._update, {}
        return Reply(write_reply(update if self._uses_memory else None, reason, action))

    def _iter_steps(self) -> Iterator[tuple[str, Action]]:
        world = self._world
        if "Staff" in world.recipe.apps:
            yield "Look it up.", Action("open_app", app_name="Staff")
            subject = next(word for word in (*STAFF_NAMES, *TEAM_NAMES) if word in world.goal)
            text_field = self._screen.inputs["Search"]
            yield (
                "Search for it.",
                Action("input_text", index=text_field.widget_index, text=subject),
            )
        pins = self._get_relevant_pins()
        self._update = {"add": [{"id": id, "values": {"pin": pin}} for id, pin in pins.items()]}
        for id, pin in pins.items():
            for change in world.expected_changes:
                if change.before:
                    yield from self._delete_person(change.before)
                elif change.after == {"Text": pin}:
                    yield from self._write_pin(change.table_path, pin)
            self._update = {"finish": [id]}
        yield "It is done.", Action("status", goal_status="complete")

    def _get_relevant_pins(self) -> dict[str, str]:
        """Return the task's PINs by owner name, in screen order."""
        world = self._world
        read_ids = {evidence.record_id for evidence in world.required_reads}
        deleted = [change.before for change in world.expected_changes]
        people = [
            person
            for key, person in world.data["Staff"].items()
            if key in read_ids or person in deleted
        ]
        if not people and (note := world.expected_changes[0].after):
            return {"note": note["Text"]}
        return {person["Name"]: person["Pin"] for person in people}

    def _write_pin(self, table_path: str, pin: str) -> Iterator[tuple[str, Action]]:
        if table_path == ANSWER_TABLE_PATH:
            yield "It is on screen.", Action("answer", text=pin)
            return
        if self._screen.title != table_path:
            yield "Go where it belongs.", Action("open_app", app_name=table_path)
        text_field = self._screen.inputs[self._world.recipe.get_table(table_path).composer]
        yield "Type it.", Action("input_text", index=text_field.widget_index, text=pin)

    def _delete_person(self, person: FieldValues) -> Iterator[tuple[str, Action]]:
        row = next(index for index, cells in self._screen.rows if cells[0] == person["Name"])
        yield "Open the entry.", Action("click", index=row)
        for reason in ("Delete it.", "Confirm."):
            yield reason, Action("click", index=self._screen.buttons["Delete"])

    @property
    def _screen(self) -> ParsedScreen:
        return ParsedScreen(self._environment.observe().text)
