"""The assembler on random records, with random batch sizes and restarts."""

import random

import pytest

import tasktap
from tasktap.schemas.wire import KIND_NAMES

from support.assembler_model import (
    compute_expected_tasks,
    encode_operations,
    generate_random_operations,
    run_assembler,
)


@pytest.mark.parametrize("seed", range(60))
def test_assembler_with_random_batches_and_restarts_matches_model(seed):
    rng = random.Random(seed)
    operations = generate_random_operations(rng, 400)
    kinds = rng.choice([KIND_NAMES, rng.sample(KIND_NAMES, 2)])
    events = run_assembler(encode_operations(operations), rng, ring_records=128, kinds=kinds)
    assert events.tasks == [task for task in compute_expected_tasks(operations) if task.kind in kinds]
    event_types = [type(event) for event in events if not isinstance(event, tasktap.TaskBatch)]
    assert event_types == [tasktap.ChannelOpened, tasktap.ChannelClosed]


@pytest.mark.parametrize("seed", range(20))
def test_evictions_are_independent_of_batch_sizes_and_restarts(seed):
    records = encode_operations(generate_random_operations(random.Random(seed), 400))
    expected = run_assembler(records, capacities=(8, 4))
    actual = run_assembler(records, random.Random(seed), ring_records=128, capacities=(8, 4))
    assert expected.gaps
    assert (actual.tasks, actual.gaps) == (expected.tasks, expected.gaps)
