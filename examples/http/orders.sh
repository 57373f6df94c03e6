#!/bin/sh
# Sends an order, receives it and acknowledges it. Requires a running `lina agent`, curl and jq.
set -eu
agent_url=${LINA_URL:-http://127.0.0.1:5462}

curl -sS --fail-with-body --retry 5 "$agent_url/v1/queues/orders/messages" \
    -H 'Lina-Id: order-1' -H 'Lina-Key: customer-7' --json '{"title":"Emma"}' >/dev/null

response=$(curl -sS --fail-with-body -X POST "$agent_url/v1/queues/orders/receive")
printf '%s' "$response" | jq -r '.deliveries[].message.body'
printf '%s' "$response" | jq '{leases: [.deliveries[].lease]}' |
    curl -sS --fail-with-body "$agent_url/v1/leases/ack" --json @-
