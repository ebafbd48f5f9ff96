"""A FastAPI service: python fastapi_app.py PORT."""

import sys
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Form, HTTPException, Response, UploadFile
from pydantic import BaseModel, Field, field_validator

app = FastAPI(title="Shop")
products, manuals = {}, {}


class ProductChanges(BaseModel):
    name: str | None = None
    quantity: int | None = None


class NewProduct(BaseModel):
    name: str
    quantity: int = 0
    note: str | None = Field(default=None, alias="备注")

    @field_validator("name")
    @classmethod
    def check_unique(cls, name):
        if any(product.name == name for product in products.values()):
            raise ValueError("a product with this name already exists")
        return name


class Product(BaseModel):
    id: int
    name: str
    quantity: int
    note: str | None = None
    manual: str | None = None


def get_product(id):
    if id not in products:
        raise HTTPException(404, "No such product.")
    return products[id]


@app.post("/products", status_code=201, tags=["Products"])
def create_product(product: NewProduct) -> Product:
    id = max(products, default=0) + 1
    products[id] = Product(id=id, **product.model_dump())
    return products[id]


@app.get("/products", tags=["Products"])
def list_products(skip: int = 0, limit: int = 2) -> list[Product]:
    return list(products.values())[skip : skip + limit]


@app.patch("/products/{id}", tags=["Products"])
def patch_product(id: int, changes: ProductChanges) -> Product:
    products[id] = get_product(id).model_copy(update=changes.model_dump(exclude_unset=True))
    return products[id]


@app.delete("/products/{id}", status_code=204, tags=["Products"])
def delete_product(id: int):
    del products[get_product(id).id]


@app.put("/products/{id}/manual", tags=["Manuals"])
async def upload_manual(id: int, manual: UploadFile | None = None, note: Annotated[str, Form()] = "") -> Product:
    manuals[id] = await manual.read()
    get_product(id).manual = manual.filename
    return products[id]


@app.get("/products/{id}/manual", tags=["Manuals"])
def download_manual(id: int):
    return Response(manuals[id], media_type="application/pdf")


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
