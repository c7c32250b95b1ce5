"""The supervisor, which owns the shared memory and the child processes, and serves the control socket.

`runner` runs `event_loop` in a thread. The loop polls the sockets, passes control requests to
`request_dispatcher`, and calls `lifecycle` after each change. `components` creates their shared objects.
"""
