"""The shop's business rules. Each public method is one operation, and its signature validates the request."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from reach_shop.erp import seed
from reach_shop.erp.seed import CURRENCY, Product, round_to_cents

Record = dict[str, Any]
Quantity = Annotated[int, Field(gt=0, le=1_000_000)]
Money = Annotated[Decimal, Field(gt=0, le=1_000_000, decimal_places=2)]
Country = Annotated[str, StringConstraints(pattern="^[A-Za-z]{2}$", to_upper=True)]

SALES_PAGE_ROWS = 50


class RequestRejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _get_record[T](table: dict[str, T], kind: str, key: str) -> T:
    if key not in table:
        raise RequestRejected(404, f"There is no {kind} {key}.")
    return table[key]


def _insert_record(table: dict[str, Record], id_field: str, prefix: str, **fields: object) -> Record:
    key = f"{prefix}-{1001 + len(table)}"
    table[key] = {id_field: key, **fields}
    return table[key]


def _require_status(record: Record, name: str, *statuses: str) -> None:
    if record["status"] not in statuses:
        raise RequestRejected(409, f"{name} is {record['status']}, not {' or '.join(statuses)}.")


class Shop:
    """Every method validates before it mutates state, so a rejected request has no effect."""

    def __init__(self) -> None:
        self._products = seed.build_products()
        self._customers = seed.build_customers()
        self._orders: dict[str, Record] = {}
        self._holds: dict[str, Record] = {}
        self._payments: dict[str, Record] = {}
        self._refunds: dict[str, Record] = {}
        self._shipments: dict[str, Record] = {}
        self._returns: dict[str, Record] = {}
        for customer_id, sku, quantity, status in seed.ORDERS:
            order = self._insert_order(customer_id, self._get_product(sku), quantity, status)
            if status in ("shipped", "delivered"):
                progress = "delivered" if status == "delivered" else "in_transit"
                self._insert_shipment(order, self._customers[customer_id]["country"], progress)
        self.create_return("SO-1006", "The left ear cup crackles.")

    def lookup_stock(self, sku: str) -> Record:
        return seed.build_stock_record(self._get_product(sku))

    def set_stock(self, sku: str, available_qty: Annotated[int, Field(ge=0, le=10**9)]) -> Record:
        self._get_product(sku).available = available_qty
        return {"sku": sku, "available_qty": available_qty}

    def reserve_stock(self, sku: str, quantity: Quantity) -> Record:
        self._deduct_stock(self._get_product(sku), quantity).held += quantity
        return _insert_record(self._holds, "hold_id", "H", sku=sku, quantity=quantity, status="held")

    def release_stock(self, hold_id: str) -> Record:
        hold = self._end_hold(hold_id, "released")
        self._get_product(hold["sku"]).available += hold["quantity"]
        return hold

    def get_price(self, sku: str, as_of: datetime | None = None) -> Record:
        product = self._get_product(sku)
        timestamp = as_of.replace(tzinfo=as_of.tzinfo or UTC) if as_of else None
        history = [entry for entry in product.prices if timestamp is None or entry[0] <= timestamp]
        if not history:
            raise RequestRejected(404, f"{sku} had no price at that time.")
        since, price = history[-1]
        return {"sku": sku, "name": product.name, "price": price, "currency": CURRENCY, "valid_from": since}

    def set_price(self, sku: str, price: Money) -> Record:
        self._get_product(sku).prices.append((datetime.now(UTC), price))
        return self.get_price(sku)

    def search_products(self, q: str = "") -> Record:
        matches = [
            {
                "sku": item.sku,
                "name": item.name,
                "name_zh": item.name_zh,
                "category": item.category,
                "price": item.price,
            }
            for item in self._products.values()
            if all(
                word in f"{item.sku} {item.name} {item.name_zh} {item.category}".lower() for word in q.lower().split()
            )
        ]
        return {"products": matches, "count": len(matches)}

    def get_customer(self, customer_id: str) -> Record:
        return _get_record(self._customers, "customer", customer_id)

    def get_order(self, order_id: str) -> Record:
        return _get_record(self._orders, "order", order_id)

    def list_orders(self, customer_id: str | None = None) -> Record:
        if customer_id is not None:
            self.get_customer(customer_id)
        orders = [order for order in self._orders.values() if customer_id in (None, order["customer_id"])]
        return {"orders": orders, "count": len(orders)}

    def create_order(self, customer_id: str, sku: str, quantity: Quantity) -> Record:
        self.get_customer(customer_id)
        return self._insert_order(customer_id, self._deduct_stock(self._get_product(sku), quantity), quantity, "open")

    def cancel_order(self, order_id: str) -> Record:
        order = self.get_order(order_id)
        _require_status(order, f"Order {order_id}", "open")
        order["status"] = "canceled"
        self._get_product(order["sku"]).available += order["quantity"]
        return order

    def charge_payment(self, customer_id: str, amount: Money, hold_id: str | None = None) -> Record:
        self.get_customer(customer_id)
        if hold_id is not None:
            _require_status(_get_record(self._holds, "hold", hold_id), f"Hold {hold_id}", "held")
        fields = {"customer_id": customer_id, "amount": amount, "currency": CURRENCY, "hold_id": hold_id}
        return _insert_record(self._payments, "payment_id", "PAY", **fields, status="charged")

    def void_payment(self, payment_id: str) -> Record:
        payment = _get_record(self._payments, "payment", payment_id)
        _require_status(payment, f"Payment {payment_id}", "charged")
        payment["status"] = "voided"
        return payment

    def create_refund(self, order_id: str, amount: Money) -> Record:
        order = self.get_order(order_id)
        if amount > (refundable := order["total"] - order["refunded"]):
            raise RequestRejected(422, f"Only {refundable} {CURRENCY} of order {order_id} is left to refund.")
        order["refunded"] += amount
        fields = {"order_id": order_id, "amount": amount, "currency": CURRENCY}
        return _insert_record(self._refunds, "refund_id", "RF", **fields, status="refunded")

    def quote_shipping(self, sku: str, country: Country) -> Record:
        product = self._get_product(sku)
        carrier, base, days = _select_carrier(country)
        cost = round_to_cents(base + Decimal(product.grams) / 500)
        return {"sku": sku, "country": country, "carrier": carrier, "cost": cost, "currency": CURRENCY, "days": days}

    def create_shipment(self, hold_id: str, country: Country) -> Record:
        """Ship the units of `hold_id` to `country`, as a new order of the customer who paid for the hold."""
        _select_carrier(country)
        hold = self._end_hold(hold_id, "shipped")
        payments = (
            payment
            for payment in self._payments.values()
            if (payment["hold_id"], payment["status"]) == (hold_id, "charged")
        )
        customer_id = next((payment["customer_id"] for payment in payments), None)
        order = self._insert_order(customer_id, self._get_product(hold["sku"]), hold["quantity"], "shipped")
        return self._insert_shipment(order, country, "in_transit")

    def track_shipment(self, order_id: str) -> Record:
        order = self.get_order(order_id)
        if order_id not in self._shipments:
            raise RequestRejected(404, f"Order {order_id} is {order['status']} and has not been shipped.")
        return self._shipments[order_id]

    def create_return(self, order_id: str, reason: Annotated[str, Field(min_length=1, max_length=1000)]) -> Record:
        _require_status(self.get_order(order_id), f"Order {order_id}", "shipped", "delivered")
        return _insert_record(
            self._returns, "return_id", "RMA", order_id=order_id, reason=reason, status="awaiting_parcel"
        )

    def get_return(self, return_id: str) -> Record:
        return _get_record(self._returns, "return", return_id)

    def list_sales(self, page: Annotated[int, Field(ge=1)] = 1) -> Record:
        pages = seed.SALES_ROWS // SALES_PAGE_ROWS
        rows = range(seed.SALES_ROWS)[(page - 1) * SALES_PAGE_ROWS : page * SALES_PAGE_ROWS]
        next_page = page + 1 if page < pages else None
        return {"page": page, "pages": pages, "next_page": next_page, "rows": [seed.build_sale(row) for row in rows]}

    def compute_totals(self) -> Record:
        stock = {
            sku: {"on_hand": item.available + item.held, "held": item.held, "available": item.available}
            for sku, item in self._products.items()
        }
        return {
            "stock_on_hand": sum(level["on_hand"] for level in stock.values()),
            "stock_held": sum(level["held"] for level in stock.values()),
            "stock": stock,
            "charged": sum(payment["amount"] for payment in self._payments.values()),
            "voided": sum(payment["amount"] for payment in self._payments.values() if payment["status"] == "voided"),
            "refunded": sum(refund["amount"] for refund in self._refunds.values()),
        }

    def _get_product(self, sku: str) -> Product:
        return _get_record(self._products, "product", sku)

    def _deduct_stock(self, product: Product, quantity: int) -> Product:
        if quantity > product.available:
            raise RequestRejected(409, f"Only {product.available} of {product.sku} are available.")
        product.available -= quantity
        return product

    def _end_hold(self, hold_id: str, status: str) -> Record:
        hold = _get_record(self._holds, "hold", hold_id)
        _require_status(hold, f"Hold {hold_id}", "held")
        hold["status"] = status
        self._get_product(hold["sku"]).held -= hold["quantity"]
        return hold

    def _insert_order(self, customer_id: str | None, product: Product, quantity: int, status: str) -> Record:
        line = {"sku": product.sku, "quantity": quantity, "unit_price": product.price}
        money = {"total": product.price * quantity, "refunded": Decimal(0), "currency": CURRENCY}
        return _insert_record(self._orders, "order_id", "SO", customer_id=customer_id, status=status, **line, **money)

    def _insert_shipment(self, order: Record, country: str, status: str) -> Record:
        carrier, _, days = _select_carrier(country)
        number = 1001 + len(self._shipments)
        self._shipments[order["order_id"]] = {
            "shipment_id": f"SH-{number}",
            "order_id": order["order_id"],
            "status": status,
            "carrier": carrier,
            "tracking_number": f"TRK{number:08}{country}",
            "country": country,
            "eta_days": 0 if status == "delivered" else days,
        }
        return self._shipments[order["order_id"]]


def _select_carrier(country: str) -> tuple[str, int, int]:
    """Return the carrier's name, base charge and days in transit for `country`. Raise `RequestRejected` for AQ."""
    if country == "AQ":
        raise RequestRejected(422, "No carrier delivers to AQ.")
    return ("Shop Ground", 5, 3) if country in ("CN", "NL", "US") else ("Shop Air", 14, 6)
