# The shop's ERP as tools. `reach dev` registers it with the ERP's real address as --endpoint.
service_name: shop
version: 1.0.0
base_url: http://127.0.0.1:8100
auth: {type: bearer, token_env: SHOP_TOKEN}
concurrency_limit: 12
tools:
  - tool_id: inventory.stock.query
    name: Stock level
    description: How many units of a product can be sold right now, and from which warehouse.
    examples: [is P-1000 in stock, how many are left, do we have any available, 这个还有货吗, 库存还剩多少]
    group: stock
    effect: read
    method: POST
    endpoint: /stock/lookup
    parameters:
      - &sku {name: sku, type: string, required: true, pattern: 'P-\d+|B\d+', description: The product code.}
    returns:  # The ERP sends 40 fields.
      - {name: sku, type: string, description: The product code.}
      - {name: available, type: integer, from: available_qty, description: Units free to sell.}
      - {name: warehouse, type: string, description: Where they are.}
      - {name: bin, type: string, description: Shelf position.}
    purposes: {quote: {fields: [available]}, count: {fields: [available, bin]}}
    snapshot: {recheck: [available]}
    probe: {params: {sku: P-1000}, every_s: 60}
    fallback: I could not tell which product you mean. Please give its code, such as P-1000.

  - tool_id: price.query
    name: Product price
    description: What one unit of a product costs.
    examples: [how much is P-1000, what does this cost, what is the price, 这个多少钱, 价格是多少]
    group: prices
    endpoint: /prices/{sku}
    parameters: [*sku]
    returns:
      - {name: sku, type: string, description: The product code.}
      - {name: price, type: number, description: The price of one unit.}
      - {name: currency, type: string, description: Its currency.}
    snapshot: as_of

  - tool_id: product.search
    name: Product search
    description: Find products in the catalogue by words of their name or category.
    examples: [search the catalogue for keyboards, which headphones do you sell, 搜索商品目录]
    group: stock
    endpoint: /products
    parameters:
      - {name: q, type: string, required: true, description: Words to look for.}
    returns:
      - {name: products, type: array, fields: [sku, name, price], description: The products found.}

  - tool_id: customer.get
    name: Customer profile
    description: A customer's name, country and loyalty tier.
    examples: [what tier is customer C-1, who is this customer, 这位客户是什么会员等级]
    group: customers
    endpoint: /customers/{customer_id}
    parameters:
      - &customer {name: customer_id, type: string, required: true, pattern: 'C-\d+', description: The customer's number.}
    returns:
      - {name: name, type: string, description: The customer's name.}
      - {name: tier, type: string, description: The loyalty tier.}
      - {name: country, type: string, description: Where orders are sent.}

  - tool_id: order.get
    name: Order details
    description: What an order holds, its total, and whether it is open, shipped or canceled.
    examples: [show order SO-1001, what was in my order, what is the status of my order, 查看订单详情]
    group: orders
    endpoint: /orders/{order_id}
    parameters:
      - &order {name: order_id, type: string, required: true, pattern: 'SO-\d+', description: The order number.}
    returns: &order_fields
      - {name: order_id, type: string, description: The order number.}
      - {name: status, type: string, description: 'open, shipped, delivered or canceled.'}
      - {name: sku, type: string, description: The product ordered.}
      - {name: quantity, type: integer, description: How many units.}
      - {name: total, type: number, description: What the order costs.}

  - tool_id: order.list
    name: Order history
    description: All the orders that a customer has placed.
    examples: [list the orders of C-1, what has this customer bought before, 这位客户的历史订单]
    group: orders
    endpoint: /orders
    parameters: [*customer]
    returns:
      - {name: orders, type: array, fields: [order_id, status, total], description: Oldest first.}

  - tool_id: order.create
    name: Place an order
    description: Place a new order for a customer, taking the units from stock.
    examples: [order two of these, I want to buy this, 帮我下单]
    group: orders
    effect: write
    method: POST
    endpoint: /orders
    parameters:
      - *customer
      - *sku
      - &quantity {name: quantity, type: integer, required: true, minimum: 1, description: How many units.}
    returns: *order_fields
    compensate: {tool: order.cancel, params: {order_id: result.order_id}}
    reconcile: &effects {endpoint: "/effects/{idempotency_key}", max_processing_s: 8}

  - tool_id: order.cancel
    name: Cancel an order
    description: Cancel an order that has not been shipped, and put its units back.
    examples: [cancel my order, I no longer want this order, 取消订单]
    group: orders
    effect: write
    method: POST
    endpoint: /orders/{order_id}/cancel
    parameters: [*order]
    returns: *order_fields
    reconcile: *effects

  - tool_id: stock.reserve
    name: Reserve units
    description: Set units aside for a checkout, so that no one else can buy them.
    examples: [put two aside for me, reserve this for the customer, 帮我预留两件]
    group: checkout
    effect: write
    method: POST
    endpoint: /stock/reserve
    parameters: [*sku, *quantity]
    returns:
      - {name: hold_id, type: string, description: Names the reservation.}
    compensate: {tool: stock.release, params: {hold_id: result.hold_id}}
    reconcile: *effects

  - tool_id: stock.release
    name: Release a reservation
    description: Give up a reservation, so that its units can be sold again.
    examples: [release the hold, 取消预留]
    group: checkout
    effect: write
    method: POST
    endpoint: /stock/release
    parameters:
      - &hold {name: hold_id, type: string, required: true, pattern: 'H-\d+', description: The reservation.}
    returns: &status
      - {name: status, type: string, description: How it stands now.}
    reconcile: *effects

  - tool_id: payment.charge
    name: Take a payment
    description: Charge an amount to a customer's card.
    examples: [charge the customer, take the payment, 向客户扣款]
    group: checkout
    effect: write
    method: POST
    endpoint: /payments
    parameters:
      - *customer
      - &amount {name: amount, type: number, required: true, exclusiveMinimum: 0, description: The amount of money.}
      - {<<: *hold, required: false}
    returns:
      - {name: payment_id, type: string, description: Names the payment.}
    compensate: {tool: payment.void, params: {payment_id: result.payment_id}}
    reconcile: *effects

  - tool_id: payment.void
    name: Void a payment
    description: Reverse a card charge before it is settled.
    examples: [void that charge, 撤销这笔扣款]
    group: payments
    effect: write
    method: POST
    endpoint: /payments/{payment_id}/void
    parameters:
      - {name: payment_id, type: string, required: true, pattern: 'PAY-\d+', description: The payment.}
    returns: *status
    reconcile: *effects

  - tool_id: shipping.quote
    name: Shipping quote
    description: What it costs to send a product to a country, and how many days it takes.
    examples: [how much is shipping to Germany, how long does delivery take, 运费是多少]
    group: shipping
    endpoint: /shipping/quote
    parameters:
      - *sku
      - &country {name: country, type: string, required: true, pattern: '[A-Z]{2}', description: An ISO country code.}
    returns:
      - {name: cost, type: number, description: The shipping charge.}
      - {name: days, type: integer, description: Days in transit.}

  - tool_id: shipping.track
    name: Track a parcel
    description: Where an order's parcel is, and when it will arrive.
    examples: [where is my parcel, has my order arrived yet, track SO-1003, 我的快递到哪了]
    group: shipping
    endpoint: /shipments/{order_id}
    parameters: [*order]
    returns:
      - {name: status, type: string, description: in_transit or delivered.}
      - {name: tracking_number, type: string, description: The carrier's number.}
      - {name: eta_days, type: integer, description: Days until it arrives.}

  - tool_id: shipping.create
    name: Ship reserved units
    description: Book a carrier, and send the units of a reservation.
    examples: [ship it now, book the carrier, 安排发货]
    group: checkout
    effect: write
    method: POST
    endpoint: /shipments
    parameters: [*hold, *country]
    returns:
      - {name: order_id, type: string, description: The order that it became.}
      - {name: tracking_number, type: string, description: The carrier's number.}
    reconcile: *effects

  - tool_id: return.create
    name: Start a return
    description: Open a return, so that a customer can send back what was delivered.
    examples: [I want to send this back, start a return, 我要退货]
    group: returns
    effect: write
    method: POST
    endpoint: /returns
    parameters:
      - *order
      - {name: reason, type: string, required: true, maxLength: 1000, description: Why it is sent back.}
    returns:
      - {name: return_id, type: string, description: Names the return.}
    reconcile: *effects

  - tool_id: return.get
    name: Return status
    description: How far a return has come.
    examples: [have you received my return, what is the status of RMA-1001, 我的退货处理到哪一步了]
    group: returns
    endpoint: /returns/{return_id}
    parameters:
      - {name: return_id, type: string, required: true, pattern: 'RMA-\d+', description: The return's number.}
    returns: *status

  - tool_id: refund.create
    name: Refund an order
    description: Pay a customer back all or part of an order's total.
    examples: [refund my order, I want my money back, 给我退款]
    group: refunds
    effect: write
    method: POST
    endpoint: /refunds
    parameters: [*order, *amount]
    returns:
      - {name: refund_id, type: string, description: Names the refund.}
      - {name: amount, type: number, description: What was paid back.}
    reconcile: *effects

  - tool_id: customer.offer
    name: Offer for a customer
    type: plan
    group: customers
    effect: read
    description: A customer's loyalty tier and then, for gold members only, whether a product can be offered to them.
    parameters: [*customer, *sku]
    steps:
      - {id: customer, tool: customer.get, params: {customer_id: "${params.customer_id}"}}
      - {id: stock, tool: inventory.stock.query, params: {sku: "${params.sku}"}, when: steps.customer.tier == "gold"}
    output: {tier: "${steps.customer.tier}", available: "${has(steps.stock) ? steps.stock.available : 0}"}
