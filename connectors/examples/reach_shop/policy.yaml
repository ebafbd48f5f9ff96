rules:
  - role: shop_assistant
    resource: [stock, prices, customers, orders, shipping, returns, reports]
    action: read
    rate: 6000/m
  - {role: shop_assistant, resource: [checkout, orders, returns, refunds], action: write, approval: none}
  # Refunds over 500 need approval.
  - {role: shop_assistant, tool: refund.create, when: params.amount > 500, approver: finance}

budgets:
  - name: shop_refunds
    tool: refund.create
    agent: shop_agent
    amount: params.amount
    per: params.order_id
    limit: 1000
    period: 1d

triggers:
  # The carrier posts to /hooks/parcel_refused.
  - name: parcel_refused
    source: {webhook: {secret_env: SHOP_HOOK_SECRET}}
    event_id: event.id
    when: event.type == "parcel.refused"
    agent: shop_agent
    tool: return.create
    params: {order_id: "${event.order_id}", reason: "The customer refused the parcel: ${event.note}"}
