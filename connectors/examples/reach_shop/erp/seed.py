"""The shop's deterministic seed data."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

CURRENCY = "USD"
OPENED_AT = datetime(2025, 1, 1, tzinfo=UTC)
REPRICED_AT = datetime(2026, 1, 1, tzinfo=UTC)  # Prices before this date are 10% lower.

# sku, name, Chinese name, category, price, grams, units in stock
PRODUCTS = (
    ("P-1000", "Wireless mouse", "无线鼠标", "accessories", "24.90", 90, 42),
    ("P-1001", "Mechanical keyboard", "机械键盘", "accessories", "89.00", 950, 120),
    ("P-1002", "27-inch monitor", "27英寸显示器", "displays", "279.00", 5400, 35),
    ("P-1003", "USB-C hub", "USB-C 扩展坞", "accessories", "39.50", 110, 260),
    ("P-1004", "Laptop stand", "笔记本支架", "furniture", "32.00", 780, 88),
    ("P-1005", "Noise-cancelling headphones", "降噪耳机", "audio", "199.00", 260, 54),
    ("P-1006", "Webcam", "网络摄像头", "video", "59.90", 140, 73),
    ("P-1007", "Desk lamp", "台灯", "furniture", "45.00", 900, 0),
    ("P-1008", "Portable SSD", "移动固态硬盘", "storage", "109.00", 60, 150),
    ("P-1009", "Office chair", "办公椅", "furniture", "349.00", 16500, 12),
    ("P-1010", "Standing desk", "升降桌", "furniture", "599.00", 31000, 7),
    ("P-1011", "Bluetooth speaker", "蓝牙音箱", "audio", "69.00", 540, 96),
    ("P-1012", "Power bank", "充电宝", "power", "35.90", 330, 310),
    ("P-1013", "HDMI cable", "高清连接线", "cables", "9.90", 80, 1000),
    ("P-1014", "Wi-Fi router", "无线路由器", "networking", "129.00", 620, 41),
    ("P-1015", "Laser printer", "激光打印机", "printing", "219.00", 7200, 18),
    ("P-1016", "Drawing tablet", "数位板", "accessories", "79.00", 420, 29),
    ("P-1017", "USB microphone", "USB 麦克风", "audio", "94.00", 510, 63),
    ("P-1018", "Laptop backpack", "电脑双肩包", "bags", "54.00", 850, 140),
    ("P-1019", "Surge protector", "防浪涌插线板", "power", "21.50", 470, 205),
    ("B20417", "Insulated bottle", "保温杯", "drinkware", "18.00", 310, 64),
)
# id, tier, discount in percent, country
CUSTOMERS = (
    ("C-1", "gold", 10, "US"),
    ("C-2", "silver", 5, "CN"),
    ("C-3", "standard", 0, "DE"),
    ("C-4", "gold", 10, "CN"),
    ("C-5", "standard", 0, "GB"),
)
# customer, sku, quantity, status; numbered from SO-1001
ORDERS = (
    ("C-1", "P-1000", 2, "delivered"),
    ("C-1", "P-1010", 2, "delivered"),
    ("C-2", "B20417", 6, "shipped"),
    ("C-3", "P-1002", 1, "open"),
    ("C-4", "P-1009", 4, "shipped"),
    ("C-5", "P-1005", 1, "delivered"),
    ("C-2", "P-1001", 3, "open"),
    ("C-3", "P-1013", 10, "canceled"),
)
SALES_ROWS = 500


@dataclass
class Product:
    sku: str
    name: str
    name_zh: str
    category: str
    grams: int
    number: int
    prices: list[tuple[datetime, Decimal]]  # Oldest first.
    available: int
    held: int = 0

    @property
    def price(self) -> Decimal:
        return self.prices[-1][1]


def round_to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(Decimal("0.01"))


def build_products() -> dict[str, Product]:
    products = {}
    for number, (sku, name, name_zh, category, price, grams, units) in enumerate(PRODUCTS):
        prices = [(OPENED_AT, round_to_cents(Decimal(price) * Decimal("0.9"))), (REPRICED_AT, Decimal(price))]
        products[sku] = Product(sku, name, name_zh, category, grams, number, prices, units)
    return products


def build_customers() -> dict[str, dict[str, Any]]:
    return {
        customer_id: {
            "customer_id": customer_id,
            "name": f"Example Customer {customer_id[2:]}",
            "email": f"{customer_id.lower()}@example.com",
            "tier": tier,
            "discount_percent": discount,
            "country": country,
        }
        for customer_id, tier, discount, country in CUSTOMERS
    }


def build_sale(row_index: int) -> dict[str, Any]:
    sku, _, _, category, price, _, _ = PRODUCTS[row_index * 8 % len(PRODUCTS)]
    quantity = row_index % 4 + 1
    return {
        "sale_id": f"S-{row_index + 1}",
        "date": f"2026-{row_index * 12 // SALES_ROWS + 1:02}-{row_index % 28 + 1:02}",
        "customer_id": CUSTOMERS[row_index % len(CUSTOMERS)][0],
        "sku": sku,
        "category": category,
        "quantity": quantity,
        "amount": Decimal(price) * quantity,
    }


def build_stock_record(product: Product) -> dict[str, Any]:
    """Return a 40-field stock record, as wide as a real ERP's. The shop's tool projects it to four fields."""
    number = product.number
    warehouse, plant = (("Shanghai", "1000"), ("Rotterdam", "2000"), ("Chicago", "3000"))[number % 3]
    return {
        "sku": product.sku,
        "name": product.name,
        "name_zh": product.name_zh,
        "category": product.category,
        "available_qty": product.available,
        "reserved_qty": product.held,
        "on_hand_qty": product.available + product.held,
        "in_transit_qty": number % 4 * 25,
        "inspection_qty": 0,
        "blocked_qty": 0,
        "warehouse": warehouse,
        "bin": f"{'ABCD'[number % 4]}-{number + 1:02}-{number % 5 + 1}",
        "plant_code": plant,
        "storage_location": "0001",
        "company_code": "SHOP",
        "material_number": f"{4_000_000 + number:018}",
        "material_type": "HAWA",
        "unit": "EA",
        "units_per_case": 12 if product.grams < 1000 else 1,
        "net_weight_g": product.grams,
        "gross_weight_g": product.grams * 11 // 10,
        "unit_cost": round_to_cents(product.prices[0][1] * Decimal("0.6")),
        "currency": CURRENCY,
        "valuation_class": "3100",
        "profit_center": f"PC-{plant}",
        "supplier_id": f"V-{300 + number % 6}",
        "purchasing_group": f"G{number % 3 + 1:02}",
        "lead_time_days": 7 + number % 4 * 7,
        "reorder_point": 10,
        "safety_stock": 5,
        "minimum_order_qty": 24,
        "mrp_type": "VB",
        "abc_class": "ABC"[number % 3],
        "batch_managed": False,
        "serial_managed": product.prices[0][1] > 150,
        "hazardous": product.category == "power",
        "country_of_origin": "CN",
        "last_counted_on": f"2026-06-{number + 1:02}",
        "created_on": OPENED_AT.date().isoformat(),
        "deletion_flag": False,
    }
