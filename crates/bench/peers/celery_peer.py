"""Times Celery groups of no-op tasks, and prints the duration of each group in seconds.

Usage: celery_peer.py GROUP_SIZE GROUP_COUNT

If the environment variable QUORUM is set, Celery uses a quorum queue and publisher confirms, which
match Lina's guarantees. Otherwise it uses its default: a classic queue without confirms.
"""

import os
import subprocess
import sys
import time

from celery import Celery, group

app = Celery("celery_peer", broker=os.environ["BENCH_BROKER"], backend="rpc://")
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=200)
if "QUORUM" in os.environ:
    app.conf.update(
        task_default_queue="celery-quorum",
        task_default_queue_type="quorum",
        broker_transport_options={"confirm_publish": True},
    )


@app.task(name="echo")
def echo(number: int) -> int:
    return number


def main(group_size: int, group_count: int) -> None:
    options = "-A celery_peer -q worker -P solo --without-gossip --without-mingle --without-heartbeat"
    command = [sys.executable, "-B", "-m", "celery", *options.split()]
    worker = subprocess.Popen(command, cwd=os.path.dirname(__file__), stderr=subprocess.DEVNULL)
    try:
        echo.delay(0).get(timeout=60)
        for _ in range(group_count):
            started = time.perf_counter()
            results = group(echo.s(number) for number in range(group_size))().get(timeout=600)
            print(time.perf_counter() - started)
            assert results == list(range(group_size))
    finally:
        worker.kill()
        worker.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
