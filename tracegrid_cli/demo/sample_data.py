"""Synthetic vehicles for the demo."""

from datetime import UTC, datetime
from typing import Any

from tracegrid import AsyncComponentClient

BUILD_TIME, REPAIR_TIME = datetime(2026, 3, 2, 9, tzinfo=UTC), datetime(2026, 9, 14, 15, tzinfo=UTC)
DEFECTIVE_LOT_ID = "NICKEL-7"


async def create_vehicles(client: AsyncComponentClient) -> None:
    """Create three vehicles, replace one module, and place a hold on a defective lot of nickel."""
    components = [
        *_make_vehicle(1, battery_count=2, modules_per_battery=3, cells_per_module=3),
        *_make_vehicle(2, battery_count=1, modules_per_battery=2, cells_per_module=12),
        *_make_vehicle(3, battery_count=1, modules_per_battery=4, cells_per_module=1104),
        *_make_module("M219", parent_id="", slot="", cell_count=12),
    ]
    await client.create(components, occurred_at=BUILD_TIME)
    defective_cell_ids = [component["id"] for component in components if component["parent_id"] in ("M121", "M211")]
    await client.record_lot("CATHODE-42", defective_cell_ids, made_from=DEFECTIVE_LOT_ID, occurred_at=BUILD_TIME)
    await client.replace("M211", "M219", reason="low capacity", occurred_at=REPAIR_TIME)
    await client.place_hold(lot_id=DEFECTIVE_LOT_ID, reason="impurity")


def _make_vehicle(
    vehicle_number: int, *, battery_count: int, modules_per_battery: int, cells_per_module: int
) -> list[dict[str, Any]]:
    vehicle_id = f"V{vehicle_number}"
    components = [{"id": vehicle_id, "type": "vehicle", "parent_id": ""}]
    for battery_number in range(1, battery_count + 1):
        battery_id = f"B{vehicle_number}{battery_number}"
        components.append({"id": battery_id, "type": "battery", "parent_id": vehicle_id})
        for slot in range(1, modules_per_battery + 1):
            module_id = f"M{vehicle_number}{battery_number}{slot}"
            components += _make_module(module_id, parent_id=battery_id, slot=str(slot), cell_count=cells_per_module)
    return components


def _make_module(id: str, *, parent_id: str, slot: str, cell_count: int) -> list[dict[str, Any]]:
    cell_ids = [f"C{id[1:]}{cell_number:0{len(str(cell_count))}}" for cell_number in range(1, cell_count + 1)]
    module = {"id": id, "type": "module", "parent_id": parent_id, "slot": slot}
    # A module's cells have one supplier, which depends on its battery, and one date, which depends on its number.
    attributes = {"supplier": "Volta" if id[2] == "1" else "Ampere", "made_on": f"2026-02-0{id[3]}"}
    return [
        module,
        *({"id": cell_id, "type": "cell", "parent_id": id, "attributes": attributes} for cell_id in cell_ids),
    ]
