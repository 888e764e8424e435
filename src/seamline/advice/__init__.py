"""The cost model: the memory and the time that a plan takes, and a search for the best layout.

No model is described a second time here. It all follows from the plan and from what the blocks ask to load:

    shard_sizes -> plan_cost -> footprint, buffers -> budget       memory, for the engine's start too
                             -> timing -> serving -> search        time, and the choice of a layout
"""
