"""All ranks as the engine process sees them: starting them, sending them steps, and noticing a death or a stall.

`launch` starts one of the two kinds of `workers`: `local_workers` in this process, or `process_workers` in processes of
their own. Both count steps with a `step_tracker`. The second also uses `rank_sockets`, `weight_loading_monitor` and
`failure_diagnosis`.
"""
