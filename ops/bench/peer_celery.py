"""Celery on Redis, with `acks_late`. Run as a script, this is the client."""

import asyncio
import os

from celery import Celery
from load import measure_and_report

app = Celery("bench", broker=os.environ["REACH_REDIS"], backend=os.environ["REACH_REDIS"])
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64, result_expires=60)


@app.task(name="read")
def echo_number(n):
    return n


async def send_call(n):
    result = echo_number.delay(n)
    await asyncio.sleep(0)  # Celery's client blocks, so let the other callers send their tasks first.
    assert result.get(timeout=60) == n


if __name__ == "__main__":
    asyncio.run(measure_and_report(send_call))
