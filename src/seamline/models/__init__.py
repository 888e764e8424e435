"""One short file for each family: a config in, stages and weight names out.

`layers`, `experts`, `delta_nets`, `indexers` and `drafts` build the blocks that families share from the usual config
keys. Throughout, `i` is the index of a layer, and `at` is a place among the checkpoint's names, such as that layer's.
"""
