"""The simulation's random writes. Each generator maps the simulation and a model state to (RPC name, fields)."""


def _sample_slot(simulation):
    return simulation.random.choice(["", "", "a", "b"])


def _sample_preferred_id(simulation, preferred_ids):
    """Return one of `preferred_ids`, which the write should accept, with probability 0.85, and otherwise any id."""
    if preferred_ids and simulation.sample_bool(0.85):
        return simulation.random.choice(preferred_ids)
    return simulation.sample_id()


def _sample_attachable_id(simulation, state):
    attachable_ids = [id for id in state.components if not state.get_link(id) and not state.count_subtree_holds(id)]
    return _sample_preferred_id(simulation, attachable_ids)


def _sample_attached_id(simulation, state):
    return _sample_preferred_id(simulation, [id for id in state.components if state.get_link(id)])


def _sample_one_or_two_ids(simulation):
    return simulation.random.sample(simulation.ids, simulation.random.choice([1, 2]))


def _generate_create(simulation, state):
    ids = _sample_one_or_two_ids(simulation)
    parent_ids = [simulation.random.choice(["", *[id for id in state.components if id not in ids]]), ids[0]]
    components = [
        {"id": id, "type": "generic", "parent_id": parent_id, "slot": parent_id and _sample_slot(simulation)}
        for id, parent_id in zip(ids, parent_ids, strict=False)
    ]
    return "CreateComponents", {"components": components}


def _generate_update(simulation, state):
    id = simulation.sample_id()
    etag = str(state.components[id].version) if id in state.components and simulation.sample_bool(0.3) else ""
    update = {
        "id": id,
        "type": simulation.random.choice(["", "x", "y"]),
        "set": {"grade": simulation.random.choice("AB")},
        "etag": etag,
    }
    return "UpdateComponents", {"updates": [update]}


def _generate_assemble(simulation, state):
    ids = dict.fromkeys(_sample_attachable_id(simulation, state) for _ in range(simulation.random.choice([1, 1, 2])))
    parent_id = simulation.sample_id()
    return "Assemble", {
        "parent_id": parent_id,
        "children": [{"id": id, "slot": _sample_slot(simulation)} for id in ids],
    }


def _generate_duplicate(simulation, state):
    """Repeat one of the last three writes. The duplicate gets a new request_id."""
    rpc_name, fields = simulation.random.choice(list(simulation.requests.values())[-3:])
    return rpc_name, {name: value for name, value in fields.items() if (rpc_name, name) != ("PlaceHold", "hold_id")}


def _generate_remove(simulation, state):
    return "Remove", {
        "id": _sample_attached_id(simulation, state),
        "parent_id": "",
        "void": simulation.sample_bool(0.2),
        "scrap": simulation.sample_bool(0.02),
    }


def _generate_void(simulation, state):
    """Remove, usually with `void`, a link that may already have ended."""
    if state.links:
        link = simulation.random.choice(state.links)
        id, parent_id = link.id, link.parent_id
    else:
        id, parent_id = simulation.random.sample(simulation.ids, 2)
    return "Remove", {"id": id, "parent_id": parent_id, "void": simulation.sample_bool(0.8), "scrap": False}


def _generate_replace(simulation, state):
    old_id, new_id = _sample_attached_id(simulation, state), _sample_attachable_id(simulation, state)
    if old_id == new_id:
        return _generate_assemble(simulation, state)
    parent_ids = [link.parent_id for link in state.links if link.id == old_id]
    return "Replace", {
        "parent_id": simulation.random.choice(["", *parent_ids[-2:]]),
        "old_id": old_id,
        "new_id": new_id,
        "void": simulation.sample_bool(0.3),
        "scrap": simulation.sample_bool(0.02),
    }


def _generate_lot_membership(simulation, state):
    memberships = [(lot_id, id) for id, component in state.components.items() for lot_id in component.lots]
    if memberships and simulation.sample_bool(0.4):
        lot_id, id = simulation.random.choice(memberships)
        return "RecordLot", {"lot_id": lot_id, "ids": [id], "made_from": [], "void": True}
    ids = _sample_one_or_two_ids(simulation)
    lot_id = simulation.random.choice(simulation.lot_ids)
    return "RecordLot", {"lot_id": lot_id, "ids": ids, "made_from": [], "void": False}


def _generate_source_link(simulation, state):
    void = bool(state.source_links) and simulation.sample_bool(0.4)
    if void:
        lot_id, source_id = simulation.random.choice(sorted(state.source_links))
    else:
        lot_id, source_id = simulation.random.sample(simulation.lot_ids, 2)
    return "RecordLot", {"lot_id": lot_id, "ids": [], "made_from": [source_id], "void": void}


def _generate_hold_or_release(simulation, state):
    open_hold_ids = [hold_id for hold_id, hold in state.holds.items() if hold.is_open]
    if simulation.sample_bool(len(open_hold_ids) / 2.5):
        return "ReleaseHold", {"hold_id": simulation.random.choice(open_hold_ids)}
    if simulation.sample_bool(0.7):
        return "PlaceHold", {"lot_id": simulation.random.choice(simulation.lot_ids), "ids": []}
    return "PlaceHold", {"lot_id": "", "ids": _sample_one_or_two_ids(simulation)}


WRITE_GENERATORS = [
    _generate_create,
    _generate_update,
    *[_generate_assemble] * 3,
    _generate_duplicate,
    _generate_remove,
    _generate_void,
    _generate_replace,
    _generate_lot_membership,
    _generate_source_link,
    _generate_hold_or_release,
]
