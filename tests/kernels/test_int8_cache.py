"""What an int8 cache loses, against attention in float32 and beside the Q8_0 of the `gguf` package."""

import gguf
import pytest
import torch

from seamline.kernels.int8_cache import Int8Entry
from seamline.kernels.operands import PAGE_TOKENS, Context, Rows
from tests.kernels.rig import REFERENCE, Rig, cpu

TOKENS = 8 * PAGE_TOKENS


def rounded_to_q8_0(x):
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))


def attention(queries, keys, values):
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)


@pytest.mark.parametrize(("key_width", "value_width", "in_keys"), [(64, 64, False), (96, 128, False), (576, 512, True)])
def test_keys_with_outlier_channels_lose_less_than_in_plain_q8_0(key_width, value_width, in_keys):
    rig = Rig(cpu(), TOKENS)
    queries, keys, values = (rig.normal(TOKENS, width) for width in (key_width, key_width, value_width))
    keys[:, 5::32] += 20  # the same in every token, so that only their rounding changes the softmax
    if in_keys:
        values = keys[:, :value_width]
    exact = attention(queries, keys, values)
    q8_0 = attention(queries, rounded_to_q8_0(keys), rounded_to_q8_0(values))

    count, positions = torch.tensor(TOKENS).int(), torch.arange(TOKENS).int()
    queries, keys, values, out = (Rows(x[:, None], count) for x in (queries, keys, values, torch.empty_like(exact)))
    cache = rig.backend.pages(TOKENS // PAGE_TOKENS, 1, key_width, value_width, in_keys, "int8")
    rig.kernels.store(keys, None if in_keys else values, positions, cache)
    context = Context(positions, torch.zeros_like(positions), positions[: len(cache.data)])
    rig.kernels.attend(queries, cache, [0], context, key_width**-0.5, out)
    (ours,) = rig.run(lambda _: [out])
    assert (ours[:, 0] - exact).norm() < 0.75 * (q8_0 - exact).norm()


@pytest.mark.parametrize(("shape", "size"), [((64, 64, False), 136), ((192, 128, False), 340), ((576, 512, True), 612)])
def test_both_layouts_take_the_bytes_that_are_counted(shape, size):
    assert Int8Entry.of(*shape).bytes == size
    for backend in (cpu(), REFERENCE):
        assert backend.pages(2, 3, *shape, "int8").data.nbytes == 2 * 3 * PAGE_TOKENS * size


def test_an_indexer_refuses_it():
    rig = Rig(cpu(), 1)
    context = Context(*[torch.zeros(3).int()] * 3)
    with pytest.raises(ValueError, match="a cache of floats"):
        rig.kernels.pool(rig.backend.pages(1, 1, 8, 8, True, "int8"), context, rig.normal(2, 4), rig.output(4))
