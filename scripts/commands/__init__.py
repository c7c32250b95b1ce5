"""One module per command, with its options and its body.

Every invocation imports all of these modules, so each imports its implementation with `lazy`.
"""
