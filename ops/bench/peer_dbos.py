"""`peer_dbos.py SECONDS STEPS` runs a DBOS workflow in the caller's process, on the same PostgreSQL server."""

import os
import sys

import uvloop
from dbos import DBOS
from load import measure_and_report

url = os.environ["REACH_POSTGRES"].rpartition("/")[0] + "/bench_dbos"
DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})


@DBOS.step()
async def echo_number(n):
    return n


@DBOS.workflow()
async def run_workflow(n, steps):
    return [await echo_number(n) for _ in range(steps)]


async def send_call(n):
    steps = int(sys.argv[2])
    assert await run_workflow(n, steps) == [n] * steps


if __name__ == "__main__":
    DBOS.launch()
    uvloop.run(measure_and_report(send_call))
    DBOS.destroy()
