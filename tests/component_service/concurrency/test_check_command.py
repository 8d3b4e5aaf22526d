"""`tracegrid components check` after an inconsistent restore, on both backends."""

import asyncio

from common.store import open_store
from component_service.domain.records import COMPONENTS
from tests.component_service.concurrency.cluster import DirectServer


async def test_command_repairs_partial_replacement(cli, location):
    async def run_command(*arguments, ok=True):
        return (await asyncio.to_thread(cli, *arguments, ok=ok, store=location)).stdout

    await run_command("init")
    async with open_store(location, "components") as store:
        server = DirectServer(store)
        await server.create_components("V", "old", "old/C1", "new", "new/C2")
        await server.attach_component("old", "V", "pack")
        stale_record = await store.get(COMPONENTS, ("old",))
        await server.replace_component("old", "new")
        await store.put_many(COMPONENTS, [stale_record])

        assert "slot 'pack' is occupied by both 'old' and 'new'" in await run_command("components", "check", ok=False)
        await run_command("components", "check", "--repair")
        assert "5 components checked: 0 faulty" in await run_command("components", "check")
        assert await server.get_subtree_ids("V") == ["new", "C2"]
        assert await server.get_recall_paths(ids=["C1"]) == [("V/old/C1", False), ("old/C1", True)]
