"""One client's large call holds up no other client. test_scheduler.py counts the steps."""

import asyncio

import seamline


def test_a_short_request_ends_while_the_samples_of_an_earlier_one_still_wait(tiny):
    many = {"n": 256, "max_new_tokens": 200, "ignore_eos": True}

    async def clients(engine):
        large = asyncio.create_task(engine.async_generate(input_ids=[1, 2, 3], sampling_params=many))
        while not engine.stats().waiting:
            await asyncio.sleep(0.001)
        await engine.async_generate(input_ids=[4, 5], sampling_params={"max_new_tokens": 5})
        waiting = engine.stats().waiting
        large.cancel()
        return waiting

    with seamline.Engine(tiny("llama"), max_running_requests=4) as engine:
        assert asyncio.run(clients(engine)) > 128
