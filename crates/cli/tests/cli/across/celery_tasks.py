"""A Celery application. `python3 celery_tasks.py QUEUE LABEL` sends a chain of two tasks to QUEUE.

The worker consumes the queue named by the environment variable WORKER_QUEUE. Each task appends one
line of JSON to the file `results`.
"""

import json
import os
import sys

from celery import Celery, Task

app = Celery("celery_tasks", broker=os.environ["LINA_BROKER"])
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_default_queue=os.environ["WORKER_QUEUE"],
    task_queue_max_priority=9,
    worker_enable_remote_control=False,
)


def append_result(result: dict[str, object]) -> None:
    with open("results", "a", encoding="utf-8") as results:
        results.write(json.dumps(result) + "\n")


@app.task(bind=True, name="record_request")
def record_request(task: Task, label: str) -> str:
    request = task.request
    append_result(
        {
            "label": label,
            "timelimit": request.timelimit,
            "has_eta": request.eta is not None,
            "group": request.group,
            "retries": request.retries,
            "priority": request.delivery_info["priority"],
            "context": request.headers["context"],
            "stamps": request.stamps,
        }
    )
    return label


@app.task(name="record_chain_end")
def record_chain_end(label: str) -> None:
    append_result({"chain_end": label})


def send_chain(queue: str, label: str) -> None:
    with app.connection() as connection:
        app.amqp.queues[app.conf.task_default_queue](connection).declare()
    first_task = record_request.s(label).set(
        queue=queue,
        time_limit=30,
        countdown=1,
        priority=7,
        headers={"context": {"tenant": None, "path": [1, 2.5, {"deep": True}]}},
    )
    first_task.stamp(origins=["shop", "till"])
    (first_task | record_chain_end.s()).delay()


if __name__ == "__main__":
    send_chain(sys.argv[1], sys.argv[2])
