"""`atmem-sdk tasks`: inspect, update, import and export the tasks in a database."""

import typer

from atmem_sdk.cli.tasks import binding_commands, import_export, query_commands, update_commands

app = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Inspect, update, import and export tasks."
)
app.command("list")(query_commands.list_tasks)
app.command("show")(query_commands.show_task)
app.command("log")(query_commands.show_log)
app.command("import")(import_export.import_task)
app.command("export")(import_export.export_task)
app.command("resolve")(update_commands.resolve_item)
app.command("skip")(update_commands.skip_item)
app.command("reopen")(update_commands.reopen_item)
app.command("retry")(update_commands.retry_items)
app.command("approve")(update_commands.approve_item)
app.command("reject")(update_commands.reject_item)
app.command("bind")(binding_commands.bind_tool)
app.command("unbind")(binding_commands.unbind_tool)
app.command("complete")(update_commands.complete_task)
app.command("delete")(update_commands.delete_task)
