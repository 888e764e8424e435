"""One rank (`rank`), and the processes in which ranks run.

The *engine process* is the one that holds the `Engine`. Through `rank_processes` it starts a `fork_server`, which forks
one process for each rank of its host. Each of those runs `rank_main`, and exchanges `messages` with host 0's engine
process over a `channel`.
"""
