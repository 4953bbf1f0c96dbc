import asyncio
import sqlite3

import pytest

from atmem_sdk import AsyncMemory, AsyncTask, Memory, Refused, Task


@pytest.mark.parametrize(("sync_class", "async_class"), [(Task, AsyncTask), (Memory, AsyncMemory)])
def test_every_public_call_has_an_async_version(sync_class, async_class):
    assert {name for name in dir(sync_class) if not name.startswith("_")} <= {
        *vars(async_class),
        "namespace",
    }


def test_coroutines_drain_a_task(db):
    async def main():
        async with AsyncMemory(db) as memory:
            task = await memory.task("t", goal="g")
            await task.add_many([{"n": n} for n in range(60)], id_field="n")
            with pytest.raises(Refused, match="not complete"):
                await task.complete()
            handled = []

            async def drain_task():
                while item := await task.claim():
                    await task.renew(item.id)
                    handled.append(item.values["n"])
                    await task.finish(item.id)

            await asyncio.gather(*(drain_task() for _ in range(6)))
            await task.complete()
            assert sorted(handled) == list(range(60))
            assert not any(item.late for item in (await task.state()).items.values())

    asyncio.run(main())


def test_history_tokens_and_administration_are_awaitable(tmp_path):
    async def main():
        async with AsyncMemory(":memory:") as source, AsyncMemory(tmp_path / "t.db") as target:
            task = await source.in_namespace("acme").task("t", goal="g")
            await task.add({}, id="a")
            assert [entry.version async for entry in task.iter_history(newest_first=True)] == [2, 1]
            secret = await source.create_token("ana")
            assert await source.create_initial_token() is None
            results = await source.copy_tasks(target) + await source.copy_tokens(target)
            assert [(each.name, each.is_changed) for each in results] == [
                ("t", True),
                ("ana", True),
            ]
            assert (await target.find_token(secret)).name == "ana"
            assert await target.list_namespaces() == ["acme"]
            assert (await target.check_tasks()).task_count == 1

    asyncio.run(main())


def test_a_write_that_waits_leaves_the_event_loop_free(tmp_path):
    async def main():
        async with AsyncMemory(tmp_path / "t.db") as memory:
            task = await memory.task("t")
            blocker = sqlite3.connect(tmp_path / "t.db", isolation_level=None)
            blocker.execute("BEGIN IMMEDIATE")
            pending_write = asyncio.create_task(task.add({}, id="a"))
            await asyncio.sleep(0.1)
            assert not pending_write.done()
            blocker.close()
            await pending_write
            assert "a" in (await task.state()).items

    asyncio.run(main())
