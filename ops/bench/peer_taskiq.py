"""taskiq on Redis streams, polling for results every 2 ms. Run as a script, this is the client."""

import os

import uvloop
from load import measure_and_report
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

URL = os.environ["REACH_REDIS"]
broker = RedisStreamBroker(URL).with_result_backend(RedisAsyncResultBackend(URL, result_ex_time=60))


@broker.task(task_name="read")
async def echo_number(n: int) -> int:
    return n


async def main():
    async def send_call(n):
        task = await echo_number.kiq(n)
        assert (await task.wait_result(check_interval=0.002, timeout=60)).return_value == n

    await broker.startup()
    await measure_and_report(send_call)
    await broker.shutdown()


if __name__ == "__main__":
    uvloop.run(main())
