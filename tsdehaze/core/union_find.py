"""Disjoint sets."""

from collections import defaultdict


class UnionFind:
    """Union-find with conflicts: pairs that are never joined into one group."""

    def __init__(self, count: int) -> None:
        self._parent = list(range(count))
        # By root: the conflicting pairs with one member in that group.
        self._conflicts: dict[int, set[int]] = {}

    def add_conflicts(self, pairs: list[list[int]]) -> None:
        for first, second in pairs:
            for index in (first, second):
                self._conflicts.setdefault(index, set()).add(first * len(self._parent) + second)

    def join(self, first: int, second: int) -> None:
        first, second = self._find_root(first), self._find_root(second)
        smaller_set, larger_set = sorted(
            (self._conflicts.get(first, set()), self._conflicts.get(second, set())), key=len
        )
        if first != second and smaller_set.isdisjoint(larger_set):
            self._parent[max(first, second)] = min(first, second)
            if larger_set:
                larger_set |= smaller_set
                self._conflicts.pop(max(first, second), None)
                self._conflicts[min(first, second)] = larger_set

    def list_groups(self) -> list[list[int]]:
        groups = defaultdict(list)
        for index in range(len(self._parent)):
            groups[self._find_root(index)].append(index)
        return list(groups.values())

    def _find_root(self, index: int) -> int:
        parent = self._parent
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index
