"""Quantised safetensors checkpoints: what their configs declare, and how several tensors make one weight.

An `Encoding` describes the tensors of one quantised matrix. Each `quant_method` has a function that turns its config
into `Rule`s, which give modules their encodings. One reader, `EncodedMatrix`, serves them all.
"""
