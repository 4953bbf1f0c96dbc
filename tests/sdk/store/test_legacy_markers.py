"""The migration to revision 0003 deletes or converts nothing that an application wrote."""

from atmem_sdk import Memory

CALL_KEY = "0123456789abcdef 'call'"


def build_request_update(request_id, task_number):
    item = {"id": request_id, "values": {"task": task_number}}
    return {"add": [item], "finish": [request_id], "complete": True}


def test_only_the_entries_of_the_langgraph_adapter_are_converted(db, memory, execute_sql):
    for name in "t#requests", "edited#requests", "damaged#requests", "escaped##requests":
        memory.task(name).update(build_request_update("r", 2))
    memory.task("edited#requests").update({"constraints": ["Keep this."]})
    memory.task("own#requests").add({"amount": 1}, id="a")
    memory.task("empty#requests")
    task = memory.task("t")
    task.add({}, id="a", key=f"{CALL_KEY} 0 begin")
    task.update({"find": "a"}, key=f"{CALL_KEY} 1 begin")
    damaged_id = memory.task("damaged#requests").uid
    execute_sql(
        "UPDATE atmem_log SET entry = :entry WHERE task = :id", entry=b"junk", id=damaged_id
    )
    expected_names = {info.name for info in memory.tasks()} - {"t#requests"}
    execute_sql("DROP TABLE atmem_tool_calls")
    execute_sql("DROP TABLE atmem_requests")
    execute_sql("UPDATE atmem_alembic_version SET version_num = '0002'")

    with Memory(db) as upgraded:
        assert {info.name for info in upgraded.tasks()} == expected_names
    rows = execute_sql(
        "SELECT thread, request_key, task_number FROM atmem_requests ORDER BY thread"
    )
    assert rows == [("edited", "r", 2), ("t", "r", 2)]
    assert execute_sql("SELECT * FROM atmem_tool_calls") == []
