"""The kinds of intent in the workload. The charged customer determines which policy rule matches."""

from typing import NamedTuple

from chaos.leaks import CARD

SKU, SOLD_OUT = "P-1013", "P-1007"
READ_SKUS = [f"P-{number}" for number in range(1000, 1020)]
UNRESTRICTED, APPROVED, REJECTED, IGNORED, DENIED = "C-1", "C-2", "C-3", "C-4", "C-5"
PLAN_WRITES = ("hold", "pay", "order")
# Reads have a short TTL. Writes keep the default hour, so that redelivered ones reach the ledger.
READ_TTL_S = 45
# The statuses that a fault may give an allowed call. The checker compares each with the ERP's effects.
NO_EFFECT_STATUSES = ("failed", "timeout", "unavailable")
FAULT_STATUSES = ("unknown", *NO_EFFECT_STATUSES)


class CallKind(NamedTuple):
    weight: float
    expected_outcome: str  # A status, or the state of a plan.
    tolerated_outcomes: tuple[str, ...] = ()
    erp_fault: str | None = None  # Injected into the ERP for this write, or for this plan's payment.


KINDS = {
    "read": CallKind(77, "ok", NO_EFFECT_STATUSES),
    "rated read": CallKind(3, "ok", (*NO_EFFECT_STATUSES, "rate_limited")),
    "read job": CallKind(1, "ok", NO_EFFECT_STATUSES),
    "write": CallKind(6, "ok", FAULT_STATUSES),
    "rated write": CallKind(1, "ok", (*FAULT_STATUSES, "rate_limited")),
    "write job": CallKind(1.5, "ok", FAULT_STATUSES),
    "short ttl": CallKind(2, "timeout", ("ok", *FAULT_STATUSES)),
    "denied": CallKind(1, "denied"),
    "approved": CallKind(0.5, "ok", FAULT_STATUSES),
    "rejected": CallKind(0.3, "denied"),
    "never answered": CallKind(0.5, "timeout"),
    "plan": CallKind(1, "completed", ("compensated", "needs_attention")),
    "failing plan": CallKind(1, "compensated", ("needs_attention",)),
    "approved plan": CallKind(0.1, "completed", ("compensated", "needs_attention")),
    "rejected plan": CallKind(0.1, "compensated", ("needs_attention",)),
    # Rare, since each holds one of the twelve slots for 30 s.
    "late commit": CallKind(0.02, "unknown", ("ok", *NO_EFFECT_STATUSES), "late commit"),
    "commit then error": CallKind(0.1, "unknown", ("ok", *NO_EFFECT_STATUSES), "commit then error"),
    "dropped reply": CallKind(0.1, "unknown", ("ok", *NO_EFFECT_STATUSES), "dropped reply"),
    "login page": CallKind(0.05, "unknown", NO_EFFECT_STATUSES, "login page"),
    "login redirect": CallKind(0.05, "unknown", NO_EFFECT_STATUSES, "login redirect"),
    "login page plan": CallKind(0.05, "needs_attention", ("compensated",), "login page"),
    "late commit plan": CallKind(0.01, "needs_attention", ("compensated",), "late commit"),
}
CUSTOMERS = {
    "denied": DENIED,
    "approved": APPROVED,
    "approved plan": APPROVED,
    "rejected": REJECTED,
    "rejected plan": REJECTED,
    "never answered": IGNORED,
}


def build_rules(shop):
    """Return the policy rules that supplement the one that allows the agent all of the shop's tools."""
    charge_rule = f"tool:{shop('payment.charge')};when:params.customer_id"
    return [
        f"{charge_rule} in ['{APPROVED}', '{REJECTED}'];approval:required",
        f"{charge_rule} == '{IGNORED}';approval_timeout:2s",
        f"{charge_rule} == '{DENIED}';effect:deny",
        f"tool:{shop('inventory.stock.query')},{shop('order.create')};approval:none;rate:1000/s;when:user == 'rated'",
    ]


def build_intent_fields(kind, shop, rng):
    item = {"sku": SKU, "quantity": rng.randint(1, 9)}
    charge = {"customer_id": CUSTOMERS.get(kind, UNRESTRICTED), "amount": rng.randint(1, 999), "card": CARD}
    read = {"params": {"sku": rng.choice(READ_SKUS)}, "ttl_s": READ_TTL_S}
    if kind == "read":
        return {"tool": shop("price.query"), **read}
    if kind == "rated read":
        return {"tool": shop("inventory.stock.query"), "user": "rated", **read}
    if kind == "read job":
        return {"tool": shop("price.query"), "params": read["params"], "background": True}
    if kind == "rated write":
        return {"tool": shop("order.create"), "params": {**item, "customer_id": UNRESTRICTED}, "user": "rated"}
    if kind.endswith("plan"):
        order = {**item, "customer_id": UNRESTRICTED, "sku": SOLD_OUT if kind == "failing plan" else SKU}
        # `hold_id` is sensitive, and must stay masked under another name too.
        hold = dict.fromkeys(("hold_id", "reference"), "${steps.hold.hold_id}")
        steps = [
            {"id": "who", "tool": shop("customer.get"), "params": {"customer_id": UNRESTRICTED}},
            {"id": "hold", "tool": shop("stock.reserve"), "params": item, "after": ["who"]},
            {"id": "pay", "tool": shop("payment.charge"), "params": {**charge, **hold}},
            {"id": "order", "tool": shop("order.create"), "params": order, "after": ["pay"]},
        ]
        return {"steps": steps, "user": "someone"}
    is_charge = kind in CUSTOMERS or KINDS[kind].erp_fault or rng.random() < 0.5
    write = {"tool": shop("payment.charge" if is_charge else "stock.reserve"), "params": charge if is_charge else item}
    if kind == "short ttl":
        return {**write, "ttl_s": rng.choice((0.001, 0.02, 0.1, 0.5, 3))}
    return {**write, "background": True} if kind == "write job" else write
