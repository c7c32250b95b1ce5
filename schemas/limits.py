"""The size limits of tables, name lists and messages. docs/internals/architecture.md describes what happens
when each limit is reached.
"""

MIB = 1 << 20

# Limits of one channel's assembler.
MAX_TASK_TABLE_ENTRIES = 1 << 18  # Registrations and open tasks together.
MAX_OPEN_TASKS = MAX_TASK_TABLE_ENTRIES // 4
MAX_BUFFERED_SUBTASK_RECORDS = 1 << 19
MAX_SNAPSHOT_TASKS = 256
MAX_SUBTASKS_PER_TASK = 1 << 14

MAX_NAME_BYTES = 32 * 1024
MAX_TYPE_BYTES = 64
# A producer starts a new generation of names when it reaches either of these limits.
MAX_GENERATION_NAMES = 1 << 17
MAX_GENERATION_BYTES = 8 * MIB
# From earlier generations, the assembler retains only the names that its tables refer to, up to these limits.
MAX_RETAINED_NAMES = 1 << 19
MAX_RETAINED_NAME_BYTES = 32 * MIB

# A message ends with the first task that makes it reach any of these thresholds.
MESSAGE_FLUSH_ROWS = 1 << 15
MESSAGE_FLUSH_NAMES = 1 << 14
MESSAGE_FLUSH_TEXT_BYTES = 5 * MIB // 4
# The resulting maximum sizes. The last task can still add its subtasks and their types.
MAX_MESSAGE_ROWS = MESSAGE_FLUSH_ROWS + MAX_SUBTASKS_PER_TASK
MAX_MESSAGE_NAMES = MESSAGE_FLUSH_NAMES + MAX_SUBTASKS_PER_TASK + 3
MAX_MESSAGE_TEXT_BYTES = MESSAGE_FLUSH_TEXT_BYTES + 4 * MAX_NAME_BYTES + 4096 * MAX_TYPE_BYTES
MAX_MESSAGE_BYTES = 7 * MIB // 2

MAX_OPEN_CHANNELS = 128
MAX_CLOSED_CHANNELS = 4096
MAX_TEAMS = 4096  # The upper bound of --max-teams.
MAX_JOB_TEAMS = 1024
MAX_GROUPS_PER_CHANNEL = 256
MAX_GROUP_TEXT_BYTES = 50 * 1024  # All group names of one channel. They must fit in a message header.
MAX_WORKERS = 64
MAX_SUBSCRIBERS = 256
MAX_QUEUED_MESSAGES = 32  # On each side of a subscriber's connection to a worker.
MAX_QUEUED_REPLIES = 64
MAX_REQUEST_BYTES = 64 * 1024
