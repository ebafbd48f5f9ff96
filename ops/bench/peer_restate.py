"""A Restate service with one durable step, and with three in sequence. granian serves `app`."""

import restate

service = restate.Service("bench")


async def echo_number(n):
    return n


@service.handler()
async def write(ctx: restate.Context, n: int) -> int:
    return await ctx.run_typed("write", echo_number, n=n)


@service.handler()
async def plan(ctx: restate.Context, n: int) -> int:
    for name in "abc":
        n = await ctx.run_typed(name, echo_number, n=n)
    return n


app = restate.app([service])
