"""Checks the results that an agent received against the ERP's record of effects."""

from collections import defaultdict

from reach.protocol.intent import compute_reach_id

# For each final state of a write step: the allowed effect counts of the step and of its compensation.
STEP_EFFECTS = {
    "done": {(1, 0)},
    "undone": {(1, 1)},
    "undo_failed": {(1, 0)},
    "undo_unknown": {(1, 0), (1, 1)},
    "unknown": {(0, 0), (1, 0)},
    **{state: {(0, 0)} for state in ("pending", "skipped", "failed", "canceled")},
}


def get_allowed_effect_counts(status):
    return {"ok": {1}, "unknown": {0, 1}}.get(status, {0})


def is_unsettled(result):
    return result["status"] == "unknown" or result.get("saga", {}).get("state") == "needs_attention"


def group_final_results(results):
    """Return the final results in `results`, grouped by id and then by (attempt, revision)."""
    finals = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result["final"] and "about" not in result and result.get("error", {}).get("code") != "id_reused":
            finals[result["id"]][result.get("attempt", 1), result.get("revision", 0)].append(result)
    return finals


def get_latest_results(results):
    return {call_id: versions[max(versions)][0] for call_id, versions in group_final_results(results).items()}


def find_violations(agent, sent, results, effects):
    """Return a description of each inconsistency between `results` and `effects`.

    `sent` maps a write's id to None, and a plan's id to the ids of its write steps, each of which depends on the
    previous one. `results` is every record of the topic of `agent`, and `effects` is the whole record of an ERP that
    only `agent` wrote to.
    """
    finals, by_call = group_final_results(results), defaultdict(list)
    for effect in effects:
        if effect["key"]:
            by_call[effect["key"].partition(".")[0]].append(effect)
    violations = []
    for call_id, steps in sent.items():
        call_effects, versions = by_call.pop(compute_reach_id(agent, call_id), []), finals[call_id]
        if not versions:
            violations.append(f"{call_id}: no outcome")
            continue
        last = versions[max(versions)][0]
        problems = [
            *_check_result_consistency(versions),
            *(_check_plan(last, steps, call_effects) if steps else _check_write(last, call_effects)),
        ]
        violations += [f"{call_id}: {problem}" for problem in problems]
    return violations + [f"{key}: took effect, and no one sent it" for key in by_call]


def _check_result_consistency(versions):
    for (attempt, revision), repeats in versions.items():
        first = repeats[0]
        if any(repeat.get(name) != first.get(name) for repeat in repeats for name in ("status", "payload", "saga")):
            yield "its repeats differ"
        if (attempt, revision + 1) in versions and not is_unsettled(first):
            yield f"{first['status']} was revised"
        if (attempt, revision + 1) not in versions and max(versions)[0] > attempt and first.get("started") is not False:
            yield "it was reopened after it may have started"


def _check_write(result, call_effects):
    allowed = {0} if "joined" in result else get_allowed_effect_counts(result["status"])
    if len(call_effects) not in allowed:
        yield f"it is {result['status']}, and took effect {len(call_effects)} times"
    elif call_effects and not result.get("payload", {}).items() <= call_effects[0]["result"].items():
        yield "its payload is not the ERP's"


def _check_plan(result, steps, call_effects):
    saga = result.get("saga", {"state": "refused", "steps": dict.fromkeys(steps, "pending")})
    if saga["state"] == "needs_attention" and result["status"] == "failed":
        yield "it is failed, but some of its steps may stand"
    step_order, compensation_order = [], []
    for name in steps:
        step_effects = [effect for effect in call_effects if effect["key"].partition(".")[2].partition("~")[0] == name]
        done = [effect["seq"] for effect in step_effects if "~undo" not in effect["key"]]
        compensated = [effect["seq"] for effect in step_effects if "~undo" in effect["key"]]
        state = saga["steps"][name]
        if (len(done), len(compensated)) not in STEP_EFFECTS.get(state, ()):
            yield f"{name} is {state}, but was done {len(done)} and undone {len(compensated)} times"
        elif saga["state"] == "compensated" and len(done) != len(compensated):
            yield f"it is compensated, but {name} stands"
        elif saga["state"] == "completed" and state not in ("done", "skipped"):
            yield f"it is completed, but {name} is {state}"
        if done and compensated and compensated[0] < done[0]:
            yield f"{name} was undone before it was done"
        step_order += done
        compensation_order += [effect["seq"] for effect in step_effects if effect["key"].endswith("~undo1")]
    if step_order != sorted(step_order) or compensation_order != sorted(compensation_order, reverse=True):
        yield "its steps took effect out of order"
