"""`reach_client.py SECONDS WORKLOAD ADDRESS` drives Reach's async SDK with the key in REACH_KEY."""

import sys

import uvloop
from load import measure_and_report

from reach_agent import AsyncReachClient, Plan


async def main(workload, address):
    async with AsyncReachClient(address) as client:
        ctx = client.begin()

        async def send_call(n):
            if workload == "plan":
                plan = Plan(sequential=True)
                for name in "abc":
                    plan.step(name, "bench.write", {"n": n})
                result, expected = await ctx.run(plan), dict.fromkeys("abc", n)
            else:
                result, expected = await ctx.invoke(f"bench.{workload}", {"n": n}), n
            assert result.payload == expected, result

        await measure_and_report(send_call)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[2:]))
