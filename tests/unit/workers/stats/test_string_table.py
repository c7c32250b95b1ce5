"""String interning."""

import numpy as np

from tasktap.workers.stats.string_table import StringSpans, StringTable


def test_string_table_matches_dict_until_full():
    rng = np.random.default_rng(0)
    name_pool = [f"{'é' * (index % 23)}{index // 3}{'x' * (index % 11)}" for index in range(3000)] + [""]
    table = StringTable(2000, 1 << 20)
    expected = {}
    for _ in range(20):
        names = rng.choice(name_pool, 500).tolist()
        tags = rng.integers(2, size=500)
        keys = list(zip(names, tags.tolist(), strict=True))
        for key in keys:
            if len(expected) < 2000:
                expected.setdefault(key, len(expected))
        assert table.intern_strings(StringSpans.from_strings(names), tags).tolist() == [
            expected.get(key, -1) for key in keys
        ]
    assert table.is_full
    assert list(zip(*table.get_entries_from(0), strict=True)) == list(expected)
    assert StringTable(10, 3).intern_strings(StringSpans.from_strings(["ab", "cd", "e", "ab"])).tolist() == [
        0,
        1,
        -1,
        0,
    ]
