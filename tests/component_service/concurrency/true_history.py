"""Random true histories of a plant, and the states that they give when read in event time order.

The expected values come from one pass over the messages, which shares no code with the service.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tests.component_service.concurrency.cluster import BASE_TIME, to_timestamp

TIERS = [["V1", "V2"], ["P1", "P2", "P3"], ["M1", "M2", "M3", "M4"]]
"""A component is attached only to one of an earlier tier, so no order of delivery can close a cycle."""
IDS = [id for tier in TIERS for id in tier]
CHILD_IDS = IDS[len(TIERS[0]) :]
SECOND_MICROSECONDS = 10**6


class Message(NamedTuple):
    rpc_name: str
    time: int
    fields: dict

    def get_request_fields(self, index):
        return self.fields | {"occurred_at": to_timestamp(self.time), "request_id": f"message-{index}"}


@dataclass
class PlantState:
    positions: dict = field(default_factory=dict)
    """The (parent_id, slot) of each attached component."""
    types: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)

    def apply_message(self, message):
        fields = message.fields
        match message.rpc_name:
            case "Assemble":
                self.positions |= {child["id"]: (fields["parent_id"], child["slot"]) for child in fields["children"]}
            case "Remove":
                del self.positions[fields["id"]]
            case "Replace":
                self.positions[fields["new_id"]] = self.positions.pop(fields["old_id"])
            case "UpdateComponents":
                (update,) = fields["updates"]
                attributes = self.attributes.get(update["id"], {}) | update["set"]
                self.attributes[update["id"]] = {key: attributes[key] for key in attributes.keys() - update["unset"]}
                self.types[update["id"]] = update["type"] or self.types.get(update["id"], "")

    def get_ancestor_ids(self, id):
        return [*self.get_ancestor_ids(parent_id), parent_id] if (parent_id := self.get_position(id)[0]) else []

    def get_position(self, id):
        return self.positions.get(id, ("", ""))

    def get_values(self, id):
        return self.types.get(id, ""), self.attributes.get(id, {})


def compute_state_at(messages, time):
    state = PlantState()
    for message in sorted(messages, key=lambda message: message.time):
        if message.time <= time:
            state.apply_message(message)
    return state


def generate_history(random, message_count):
    """Return messages in event time order. A component that is moved can leave and enter at the same time."""
    state, messages, time = PlantState(), [], BASE_TIME
    while len(messages) < message_count:
        generator = random.choice(
            [
                _generate_attach,
                _generate_attach,
                _generate_attach,
                _generate_repeat,
                _generate_remove,
                _generate_remove,
                _generate_replace,
                _generate_update,
            ]
        )
        if generated := generator(random, state):
            is_move = generator is _generate_attach and messages and messages[-1].rpc_name == "Remove"
            time += 0 if is_move and random.random() < 0.5 else SECOND_MICROSECONDS
            messages.append(Message(generated[0], time, generated[1]))
            state.apply_message(messages[-1])
    return messages


def insert_wrong_scans(random, messages, count):
    """Return `messages`, where up to `count` links are scanned twice with a wrong id, and then corrected."""
    new_link_indexes = [
        index
        for index, message in enumerate(messages)
        if message.rpc_name == "Assemble"
        and message.fields["children"][0]["id"] not in compute_state_at(messages[:index], message.time).positions
    ]
    messages = list(messages)
    for index in random.sample(new_link_indexes, min(count, len(new_link_indexes))):
        _, time, fields = messages[index]
        wrong_id, (child,) = f"wrong-{index}", fields["children"]
        correction = {"old_id": wrong_id, "new_id": child["id"], "parent_id": fields["parent_id"], "void": True}
        messages[index] = Message("Assemble", time, fields | {"children": [child | {"id": wrong_id}]})
        messages.append(messages[index]._replace(time=time + SECOND_MICROSECONDS // 4))
        messages.append(Message("CreateComponents", BASE_TIME, {"components": [{"id": wrong_id}]}))
        messages.append(Message("Replace", time + SECOND_MICROSECONDS // 2, correction))
    return messages


def _list_parent_ids(id):
    return [parent_id for tier in TIERS[: 1 + (id in TIERS[2])] for parent_id in tier]


def _generate_attach(random, state):
    id = random.choice(CHILD_IDS)
    parent_id, slot = random.choice(_list_parent_ids(id)[-3:]), random.choice(["", "a", "a", "b"])
    if id in state.positions or (slot and (parent_id, slot) in state.positions.values()):
        return None
    return "Assemble", {"parent_id": parent_id, "children": [{"id": id, "slot": slot}]}


def _generate_repeat(random, state):
    parent_id, slot = state.get_position(id := random.choice(CHILD_IDS))
    return parent_id and ("Assemble", {"parent_id": parent_id, "children": [{"id": id, "slot": slot}]})


def _generate_remove(random, state):
    parent_id, _ = state.get_position(id := random.choice(CHILD_IDS))
    return parent_id and ("Remove", {"id": id, "parent_id": parent_id})


def _generate_replace(random, state):
    old_id, new_id = random.sample(random.choice(TIERS[1:]), 2)
    if old_id not in state.positions or new_id in state.positions:
        return None
    return "Replace", {"old_id": old_id, "new_id": new_id, "parent_id": state.positions[old_id][0]}


def _generate_update(random, _):
    name, other_name = random.sample(["eol", "grade"], 2)
    update = {
        "id": random.choice(["P1", "M1"]),
        "type": random.choice(["", "x", "y"]),
        "set": {name: random.choice(["PASS", "FAIL"])},
        "unset": random.choice([[], [], [other_name]]),
    }
    return "UpdateComponents", {"updates": [update]}
