"""Execution of one job from any screen. A job that may have been attempted is checked first."""

from atmem_datascope.phone.device import EXPORT_DIRECTORY
from atmem_datascope.phone.schema import FieldValues
from atmem_datascope.recipe import DONE, Add, Answer, Delete, Edit
from atmem_datascope.reference.navigation import (
    NAVIGATE_BACK,
    PlannedAction,
    click_element,
    find_rows,
    navigate_to_list,
    open_row,
    type_into_field,
)
from atmem_datascope.reference.policy_state import (
    TERMINAL_STATUSES,
    OperationJob,
    OperationStage,
    PolicyState,
)
from atmem_datascope.reference.screen_parser import ParsedScreen, parse_cells
from atmem_datascope.text_templates import fill_templates
from atmem_sdk.agent import Action

SAVE_REASON = "The form is complete, so save it."


class JobExecutor:
    """The executor of one job. Its planning methods return an action, or close the job."""

    def __init__(
        self, job: OperationJob, stage: OperationStage, state: PolicyState, screen: ParsedScreen
    ) -> None:
        self._job, self._stage, self._state, self._screen = job, stage, state, screen
        self._table = stage.table
        self._was_save_attempted = any(SAVE_REASON in reply for reply in state.replies[-1:])
        values = {**state.known_values, **job.values}
        self._selector = fill_templates(stage.operation.selector, values)
        self._fields = fill_templates(stage.operation.fields, values)
        self._has_detail_fields = any(name in self._table.details for name in self._fields)

    def plan_next_action(self) -> PlannedAction | None:
        """Return the job's next action, or close the job and return None."""
        match self._stage.operation:
            case Add() | Edit():
                return self._write_record()
            case Delete():
                return self._delete_record()
            case Answer():
                return self._send_answer()
        return self._export_list()

    def _write_record(self) -> PlannedAction | None:
        is_saved = self._is_message_for_record(
            self._screen.toast, "Saved", self._selector | self._fields
        )
        if (
            self._job.status == "started"
            and is_saved
            and (self._was_save_attempted or not self._has_detail_fields)
        ):
            return self._close_job()
        if (
            self._screen.kind in ("form", "picker")
            and self._job.status != "remaining"
            and (planned_action := self._continue_form())
        ):
            return planned_action
        return self._edit_record() if self._selector else self._add_record()

    def _add_record(self) -> PlannedAction | None:
        if self._job.status == "remaining" and DONE not in self._state.recipe.misses:
            return self._begin_new_record()
        duplicate_count = sum(
            job.stage is self._stage
            and job.status in TERMINAL_STATUSES
            and all(
                job.values.get(name) == self._job.values.get(name)
                for name in self._stage.operation.variables
            )
            for job in self._state.jobs.values()
        )
        record = self._screen.parse_detail_record(self._table)
        if (
            record
            and self._matches_new_record(record)
            and (not duplicate_count or self._needs_edit(record))
        ):
            return self._edit_or_close_job(record)
        rows = find_rows(
            self._screen,
            self._table,
            self._fields,
            self._matches_new_record,
            min_count=duplicate_count + 1,
        )
        if isinstance(rows, PlannedAction):
            return rows
        if len(rows) <= duplicate_count:
            return self._begin_new_record()
        return self._verify_row(*max(rows, key=lambda row: self._needs_edit(row[1])))

    def _matches_new_record(self, record: FieldValues) -> bool:
        """Return whether `record` is the one to add, possibly saved without its optional fields."""
        return all(
            record[name] == value
            or (
                name not in self._table.required_fields
                and record[name] == self._table.default_values[name]
            )
            for name, value in self._fields.items()
            if name in record
        )

    def _begin_new_record(self) -> PlannedAction:
        screen, table = self._screen, self._table
        path = (
            table.get_group_path(self._fields) if table.composer else screen.get_path(table) or ()
        )
        navigation = navigate_to_list(
            screen, table, path if screen.kind == "list" or table.composer else ()
        )
        if isinstance(navigation, PlannedAction):
            return navigation
        self._state.start_job(self._job)
        if table.composer in screen.inputs:
            return type_into_field(
                screen.inputs[table.composer], self._fields[table.title_field], "Type it in."
            )
        return click_element(screen.buttons[f"New {table.noun}"], f"Tap New {table.noun}.")

    def _edit_record(self) -> PlannedAction | None:
        if (record := self._screen.parse_detail_record(self._table)) and self._matches_selector(
            record
        ):
            return self._edit_or_close_job(record)
        rows = find_rows(self._screen, self._table, self._selector, self._matches_selector)
        if isinstance(rows, PlannedAction):
            return rows
        return self._verify_row(*rows[0]) if rows else self._close_job("it is not there")

    def _matches_selector(self, record: FieldValues) -> bool:
        return self._selector.items() <= record.items()

    def _needs_edit(self, record: FieldValues) -> bool:
        return any(record.get(name, value) != value for name, value in self._fields.items())

    def _verify_row(self, index: int, row: FieldValues) -> PlannedAction | None:
        if self._needs_edit(row) or self._has_detail_fields:
            return click_element(index, f"Open {row[self._table.title_field]}.")
        return self._close_job()

    def _edit_or_close_job(self, record: FieldValues) -> PlannedAction | None:
        if not self._needs_edit(record):
            return self._close_job()
        self._state.start_job(self._job)
        return click_element(self._screen.buttons["Edit"], "Tap Edit.")

    def _continue_form(self) -> PlannedAction | None:
        """Return the next action in the open form or picker, or None if it is another job's."""
        screen = self._screen
        heading = (screen.get_path(self._table) or ("",))[0]
        if screen.kind == "picker":
            option = self._fields.get(heading.removeprefix("Choose "))
            return (option and open_row(screen, option, f"Pick {option}.")) or NAVIGATE_BACK
        form_values = {name: input_widget.value for name, input_widget in screen.inputs.items()}
        if not heading or not self._is_form_for_job(heading, form_values):
            return None
        self._state.start_job(self._job)
        return self._fill_form()

    def _is_form_for_job(self, heading: str, form_values: FieldValues) -> bool:
        if self._selector:
            return heading.startswith("Edit") and all(
                form_values.get(name, value) in (value, self._fields.get(name))
                for name, value in self._selector.items()
            )
        if heading.startswith("Edit"):
            return self._matches_new_record(form_values)
        # Saving closes a form, so one that still holds this job's values was not saved.
        entered_values = {name: form_values[name] for name in self._fields if form_values[name]}
        has_job_values = (
            self._table.title_field in entered_values
            and entered_values.items() <= self._fields.items()
        )
        return self._job.status == "started" or has_job_values

    def _fill_form(self) -> PlannedAction:
        # Change the selector's fields last, so that a prematurely saved record can still be found.
        for name, input_widget in sorted(
            self._screen.inputs.items(), key=lambda item: item[0] in self._selector
        ):
            value = self._fields.get(name, input_widget.value)
            if input_widget.is_edited and name not in self._fields:
                return click_element(
                    input_widget.widget_index, f"{name} was changed by mistake, so switch it back."
                )
            if value == input_widget.value:
                continue
            if input_widget.kind == "field":
                return type_into_field(input_widget, value, f"Fill in the {name.lower()} field.")
            return click_element(
                input_widget.widget_index,
                f"Turn {name} {value}."
                if input_widget.kind == "switch"
                else f"Choose the {name.lower()}.",
            )
        return click_element(self._screen.buttons["Save"], SAVE_REASON)

    def _delete_record(self) -> PlannedAction | None:
        screen = self._screen
        if self._job.status == "started" and self._is_message_for_record(
            screen.toast, "Deleted", self._selector
        ):
            return self._close_job()
        if self._is_message_for_record(screen.dialog, "Delete?", self._selector):
            return self._confirm_dialog("Delete")
        if (record := screen.parse_detail_record(self._table)) and self._matches_selector(record):
            return click_element(screen.buttons["Delete"], "This is the one, so tap Delete.")
        rows = find_rows(screen, self._table, self._selector, self._matches_selector)
        if isinstance(rows, PlannedAction):
            return rows
        return (
            click_element(rows[0][0], f"Open {self._selector[self._table.title_field]}.")
            if rows
            else self._close_job("it is not there")
        )

    def _export_list(self) -> PlannedAction | None:
        path = self._table.get_group_path(self._selector)
        export_path = f"{EXPORT_DIRECTORY}/{path[-1]}.{self._table.exports}"
        if self._job.status == "started" and self._screen.toast == f"Exported: {export_path}":
            return self._close_job()
        if self._screen.dialog == f"Export?: {export_path}":
            return self._confirm_dialog("Export")
        navigation = navigate_to_list(self._screen, self._table, path)
        if navigation is not True:
            return navigation or self._close_job("it is not there")
        if "Export" not in self._screen.buttons:
            return click_element(self._screen.buttons["Clear"], "Clear the search.")
        return click_element(self._screen.buttons["Export"], "Tap Export.")

    def _send_answer(self) -> PlannedAction | None:
        text = self._fields["Text"]
        if self._job.status == "started" and self._screen.toast == f"Answered: {text}":
            return self._close_job()
        self._state.start_job(self._job)
        return PlannedAction("Tell the user.", Action("answer", text=text))

    def _confirm_dialog(self, button: str) -> PlannedAction:
        self._state.start_job(self._job)
        return click_element(self._screen.buttons[button], "Confirm.")

    def _is_message_for_record(self, text: str, prefix: str, fields: FieldValues) -> bool:
        """Return whether the toast or dialog `text` has `prefix` and describes `fields`."""
        if not text.startswith(f"{prefix}: ") or (
            self._screen.title and self._screen.get_path(self._table) is None
        ):
            return False
        record = parse_cells(self._table, text.removeprefix(f"{prefix}: ").split(" | "))
        return all(record.get(name, value) == value for name, value in fields.items())

    def _close_job(self, reason: str = "it was done already") -> PlannedAction | None:
        self._state.close_job(self._job, self._stage, reason)
        return None
