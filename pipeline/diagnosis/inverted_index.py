"""An index that is built once per detection pass, so that the cost per job is independent of fleet size."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


class InvertedIndex[Item]:
    """Finds the items that have any of the given keys, in the order in which the items were added."""

    def __init__(self, entries: Iterable[tuple[Item, Iterable[Hashable]]]) -> None:
        self._items: list[Item] = []
        self._positions: dict[Hashable, set[int]] = defaultdict(set)
        self._position_by_id: dict[int, int] = {}
        for item, keys in entries:
            self.add_keys(item, keys)

    def add_keys(self, item: Item, keys: Iterable[Hashable]) -> None:
        """Add `keys` to `item`, and add `item` if it is new."""
        position = self._position_by_id.setdefault(id(item), len(self._items))
        if position == len(self._items):
            self._items.append(item)
        for key in keys:
            self._positions[key].add(position)

    def find_items(self, keys: Iterable[Hashable]) -> list[Item]:
        positions = {position for key in keys for position in self._positions.get(key, ())}
        return [self._items[position] for position in sorted(positions)]
