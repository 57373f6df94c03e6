"""Sends and receives messages at the protocol level, without Lina's mapping.

    python3 plain_client URL send QUEUE < RECORDS
    python3 plain_client URL receive QUEUE COUNT > RECORDS

A record is one line of JSON that maps each wire field's name to its value. Fields that the broker
adds on delivery are omitted.
"""

import importlib
import json
import sys
from urllib.parse import urlsplit

MODULES = {
    "activemq": "stomp_client",
    "amqp": "rabbitmq_client",
    "artemis": "artemis_client",
    "hornetq": "stomp_client",
    "kafka": "kafka_client",
    "nats": "nats_client",
}


def main() -> None:
    url = urlsplit(sys.argv[1])
    verb, queue = sys.argv[2:4]
    client = importlib.import_module(MODULES[url.scheme]).Client(url)
    if verb == "send":
        for line in sys.stdin:
            client.send_record(queue, json.loads(line))
    else:
        for record in client.receive_records(queue, int(sys.argv[4])):
            print(json.dumps(record, sort_keys=True))


if __name__ == "__main__":
    main()
