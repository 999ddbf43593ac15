from collections import OrderedDict

from hypothesis import given, settings
from hypothesis import strategies as st

from router.index.tree import PrefixTree
from router.protocol.events import Tier
from router.replication import snapshot
from router.tokenizer.blocks import BlockHasher, count_blocks, hash_at, pack_tokens

examples = settings(max_examples=200)
prompts = st.lists(st.integers(0, 2), max_size=10)


def hashes(tokens):
    return BlockHasher(1).chain(b"root", pack_tokens(tokens))


def serve(tree, shelf, tokens, now=0.0, output=0):
    tree.unlock(tree.lock(shelf, hashes(tokens), now), output, now)


def held(tree, shelf, tokens):
    return tree.match(hashes(tokens)).get(shelf, 0)


def audit(tree):
    nodes = list(snapshot.all_nodes(tree))
    assert all(node.holders for node in nodes)
    for shelf in tree.shelves.values():
        mine = {node: node.holders[shelf] for node in nodes if shelf in node.holders}
        assert shelf.size == sum(n.end - n.start + h.output for n, h in mine.items())
        assert shelf.claimed == sum(n.end - n.start for n, h in mine.items() if h.locks)
        assert set(shelf.lru) <= set(mine)
        for node, entry in mine.items():
            assert entry.held_children == sum(child in mine for child in node.children.values())
            assert entry.held_children or entry.locks or node in shelf.lru


class PlainLru:
    """A block-by-block cache: the slow twin of a shelf."""

    def __init__(self, capacity):
        self.capacity, self.blocks = capacity, OrderedDict()

    def serve(self, packed):
        for block in reversed(range(count_blocks(packed))):
            self.blocks[hash_at(packed, block)] = None
            self.blocks.move_to_end(hash_at(packed, block))
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)

    def held(self, packed):
        return sum(hash_at(packed, block) in self.blocks for block in range(count_blocks(packed)))


@examples
@given(st.lists(st.tuples(st.sampled_from("ab"), prompts), max_size=40), st.integers(1, 25))
def test_it_holds_what_a_plain_lru_cache_holds(requests, capacity):
    tree, twins = PrefixTree(capacity), {name: PlainLru(capacity) for name in "ab"}
    for now, (name, tokens) in enumerate(requests):
        for worker, twin in twins.items():
            assert held(tree, tree.shelf(worker), tokens) == twin.held(hashes(tokens))
        serve(tree, tree.shelf(name), tokens, now)
        twins[name].serve(hashes(tokens))
        audit(tree)


@examples
@given(st.data())
def test_overlapping_requests_keep_the_books_and_the_saved_copy_right(data):
    tree, running, saved = PrefixTree(14), [], {}
    tree.changed = {}
    for now in range(data.draw(st.integers(0, 40))):
        shelf = tree.shelf(data.draw(st.sampled_from("ab")))
        action = data.draw(st.sampled_from(["lock", "lock", "unlock", "unlock", "expire", "move"]))
        if action == "lock":
            running.append(tree.lock(shelf, hashes(data.draw(prompts)), now))
        elif action == "unlock" and running:
            lock = running.pop(data.draw(st.integers(0, len(running) - 1)))
            tree.unlock(lock, data.draw(st.none() | st.integers(0, 3)), now)
        elif action == "move":
            start, tier = data.draw(st.integers(0, 5)), data.draw(st.sampled_from(Tier))
            tree.set_tier(shelf, hashes(data.draw(prompts)), start, tier)
        else:
            tree.expire(shelf, now - 5)
        audit(tree)
        for lock in running:
            assert tree.match(lock.node.prefix()).get(lock.shelf, 0) == lock.node.end
        saved |= {name: node and snapshot.save_node(node, 0) for name, node in tree.changed.items()}
        tree.changed.clear()

    copy = PrefixTree(1000)
    for name in "ab":
        copy.shelf(name)
    fields = {name: value for name, value in saved.items() if value}
    list(snapshot.restore(copy, fields | {snapshot.WORKERS: snapshot.save_workers(tree)}, 0))
    assert {node.name for node in snapshot.all_nodes(tree)} == set(fields)
    for node in snapshot.all_nodes(tree):
        before, after = (t.match(node.prefix()).items() for t in (tree, copy))
        assert {s.name: n for s, n in before} == {s.name: n for s, n in after}

    for lock in running:
        tree.unlock(lock, 0, 50)
    for shelf in tree.shelves.values():
        assert shelf.size <= shelf.capacity
        tree.expire(shelf, 100)
    assert not tree.root.children


def test_the_tail_goes_first():
    tree = PrefixTree(100)
    shelf = tree.shelf("a")
    serve(tree, shelf, [1] * 80)
    serve(tree, shelf, [2] * 40)
    assert held(tree, shelf, [1] * 80) == 60
    serve(tree, shelf, [3] * 150)
    assert held(tree, shelf, [3] * 150) == 100


def test_output_takes_room_once():
    tree = PrefixTree(100)
    shelf = tree.shelf("a")
    serve(tree, shelf, [1] * 10, output=20)
    assert shelf.size == 30
    serve(tree, shelf, [1] * 35, output=5)
    assert shelf.size == 40


def test_a_long_conversation_stays_one_node():
    tree = PrefixTree(1000)
    for turn in range(1, 50):
        serve(tree, tree.shelf("a"), range(turn * 5), turn, output=2)
    assert len(list(snapshot.all_nodes(tree))) == 1


def test_a_prompt_that_never_ran_is_not_kept():
    tree = PrefixTree(100)
    shelf = tree.shelf("a")
    serve(tree, shelf, [1] * 10)
    serve(tree, shelf, [1] * 30, output=None)
    assert held(tree, shelf, [1] * 30) == 10


def test_a_new_generation_voids_one_worker():
    tree = PrefixTree(100)
    for name in "ab":
        tree.describe(tree.shelf(name), 100, "first")
        serve(tree, tree.shelf(name), [1] * 10)
    tree.describe(tree.shelf("a"), 100, "second")
    assert tree.match(hashes([1] * 10)) == {tree.shelf("b"): 10}
