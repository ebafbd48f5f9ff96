"""The page that shows the use of budgets."""

from fastapi import Request
from fastapi.responses import Response

from reach.services.hub.api import budgets
from reach.services.hub.console.dependencies import SignedInViewer
from reach.services.hub.console.rendering import (
    PageNumber,
    compute_row_limit,
    create_page_router,
    render_page,
    select_page,
)
from reach.services.hub.state import Hub

router = create_page_router()
SUMMARY_COUNTER_COUNT = 5


@router.get("/budgets")
async def show_budgets(
    request: Request,
    hub: Hub,
    viewer: SignedInViewer,
    name: str = "",
    per: budgets.PerValue = None,
    page: PageNumber = 1,
) -> Response:
    """Show every budget with its most used counters or, given `name`, one with a page of its counters."""
    if not name:
        row_page = select_page(await budgets.list_visible_budgets(hub, viewer), page)
        views = await budgets.describe_budgets(hub, list(row_page.rows), SUMMARY_COUNTER_COUNT)
    else:
        budget = await budgets.find_visible_budget(hub, viewer, name)
        if per:
            views = [await budgets.describe_counter(hub, budget, per)]
        else:
            views = await budgets.describe_budgets(hub, [budget], compute_row_limit(page))
        row_page = select_page(views[0]["counters"], page)
        views[0]["counters"] = row_page.rows
    return render_page(request, "budgets", budgets=views, page=row_page, name=name, per=per)
