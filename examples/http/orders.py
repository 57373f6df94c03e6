"""Sends an order, receives it and acknowledges it. Requires a running `lina agent`."""

import json
import os
from urllib.request import Request, urlopen

AGENT_URL = os.environ.get("LINA_URL", "http://127.0.0.1:5462")


def post_json(path: str, value: object = None, headers: dict[str, str] | None = None) -> bytes:
    headers = {"Content-Type": "application/json", **(headers or {})}
    with urlopen(Request(AGENT_URL + path, json.dumps(value).encode(), headers)) as response:
        return bytes(response.read())


post_json("/v1/queues/orders/messages", {"title": "Emma"}, {"Lina-Id": "order-1", "Lina-Key": "customer-7"})

for delivery in json.loads(post_json("/v1/queues/orders/receive?max=10"))["deliveries"]:
    print(delivery["message"]["body"])
    post_json("/v1/leases/ack", {"leases": [delivery["lease"]]})
