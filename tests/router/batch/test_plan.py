from router.frontends.batch.assignment import Assignment
from router.frontends.batch.lines import Line
from router.frontends.batch.plan import Item, leaders, plan
from router.index.entries import Shelf
from router.scheduling.target import Target
from router.tokenizer.blocks import BlockHasher, pack_tokens
from router.tokenizer.prompt import Prompt


def item(*parts):
    """Each part is a token and how often it repeats."""
    tokens = [token for token, times in parts for _ in range(times)]
    hashes = BlockHasher(16).chain(b"", pack_tokens(tokens))
    name = "-".join(str(token) for token, _ in parts)
    return Item(Line(0, name, "", 0, 0, ""), Prompt(len(tokens), hashes), 16)


def test_only_a_group_too_large_to_balance_is_split():
    large = [item((0, 1024), (own, 64)) for own in range(100)]
    small = [item((group, 1024), (own, 64)) for own in range(4) for group in (1, 2, 3)]
    groups = plan(small + large, 4, 16)
    heads = [{one.line.custom_id[0] for one in group} for group in groups]
    assert sorted(map("".join, heads)) == ["0", "0", "0", "1", "2", "3"]
    assert sum(map(len, groups)) == 112


def test_each_level_of_a_nested_prefix_has_one_leader():
    items = [item((0, 512), (part, 512), (own, 32)) for own in (7, 8, 9) for part in (1, 2)]
    (group,) = plan(items, 1, 16)
    a, b, c, d, e, f = group
    assert leaders(group) == {b: a, c: a, d: a, e: d, f: d}


def test_nothing_waits_where_nothing_is_shared():
    groups = plan([item((0, 32), (own, 512)) for own in range(1, 9)], 2, 16)
    assert [(len(group), leaders(group)) for group in groups] == [(1, {})] * 8


def test_an_assignment_counts_a_prefix_once_and_leaves_room_for_other_traffic():
    assignment = Assignment(Target("w", Shelf("w", 100), "w"), 16)
    first, sibling, stranger = item((0, 1024), (1, 64)), item((0, 1024), (2, 64)), item((3, 1024))
    assignment.open(first)
    assert assignment.has_room(sibling) and not assignment.has_room(stranger)
    assignment.target.charge(1, 0, 0)
    assert not assignment.has_room(sibling)
    assignment.close(first)
    assert assignment.has_room(stranger)
