import asyncio

from reach_connector.runtime.limits import FairSemaphore, RateLimiter


async def yield_to_event_loop():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_calls_whose_slots_were_voided_send_nothing_until_they_have_new_ones():
    slots, pace, sent, resumed, answered = FairSemaphore(), RateLimiter(), [], asyncio.Event(), asyncio.Event()
    pace.before_request = slots.reacquire_if_revoked

    async def call(number):
        async with slots:
            await resumed.wait()
            await pace.acquire()
            sent.append(number)
            await answered.wait()

    slots.resize(3)
    calls = [asyncio.create_task(call(number)) for number in range(3)]
    await yield_to_event_loop()
    slots.revoke_all()
    resumed.set()
    await yield_to_event_loop()
    assert (sent, slots.in_use) == ([], 0)

    calls[0].cancel()
    slots.resize(1)
    await yield_to_event_loop()
    assert (sent, slots.in_use) == ([1], 1)

    answered.set()
    await asyncio.wait(calls)
    assert (sent, slots.in_use) == ([1, 2], 0)
