"""The benchmark's short tasks, backlog and resuming, on DBOS. `scripts/bench-dbos` runs it.

Each turn has a process and a database of its own. DBOS leaves both databases syncing every commit.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from dbos import DBOS

SERVER = os.environ["TEST_DATABASE_URL"]
ROUNDS = 3
ROWS = {
    "short 64": ["Short tasks, 64 clients (tasks/s)", "... bytes of WAL for each"],
    "short 1": ["Short tasks, 1 client (tasks/s)"],
    "backlog 2000": ["A backlog of 2,000 (runs/s)"],
    "resume 1": ["From a restart's launch to the next step of 1 (ms)"],
    "resume 1000": ["From a restart's launch to the next step of 1,000 (ms)"],
}

arrivals = threading.Semaphore(0)


@DBOS.step()
def answer() -> str:
    return secrets.token_hex(50)


@DBOS.workflow()
def short_task(question: str) -> str:
    return answer()


@DBOS.workflow()
def interrupted() -> None:
    answer()
    arrivals.release()
    threading.Event().wait()


def ask(_: int) -> None:
    assert len(short_task(secrets.token_hex(50))) == 100


def wal_bytes() -> float:
    with psycopg.connect(SERVER) as connection:
        return connection.execute("SELECT (pg_current_wal_lsn() - '0/0')::float8").fetchall()[0][0]


def short(clients: int) -> list[float]:
    tasks = 300 if clients == 1 else 20 * clients
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(32)))
        before, started = wal_bytes(), time.perf_counter()
        list(pool.map(ask, range(tasks)))
        return [tasks / (time.perf_counter() - started), (wal_bytes() - before) / tasks]


def backlog(runs: int) -> list[float]:
    # Its default of a second between polls would allow only 64 runs a second.
    queue = DBOS.register_queue("backlog", worker_concurrency=64, polling_interval_sec=0.01)
    queue.enqueue(short_task, "").get_result()
    started = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda _: queue.enqueue(short_task, secrets.token_hex(50)), range(runs)))
    while DBOS.list_workflows(status=["ENQUEUED", "PENDING"], limit=1):
        time.sleep(0.05)
    rate = runs / (time.perf_counter() - started)
    assert all(len(handle.get_result()) == 100 for handle in handles)
    return [rate]


def take_turn(work: str, size: int, url: str) -> list[float]:
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    launched = time.perf_counter()
    DBOS.launch()
    if work == "short":
        return short(size)
    if work == "backlog":
        return backlog(size)
    for _ in range(size if work == "crash" else 0):
        DBOS.start_workflow(interrupted)
    for _ in range(size):
        assert arrivals.acquire(timeout=120), "a workflow did not get past its first step"
    return [(time.perf_counter() - launched) * 1000]


def measure(work: str, size: str, database: str) -> list[float]:
    name = f"dbos_bench_{secrets.token_hex(8)}"
    with tempfile.TemporaryDirectory() as folder, psycopg.connect(SERVER, autocommit=True) as server:
        url = f"sqlite:///{folder}/dbos.db"
        if database == "Postgres":
            server.execute(f"CREATE DATABASE {name}")
            url = f"{SERVER.rsplit('/', 1)[0].replace('postgres:', 'postgresql:')}/{name}"
        for turn in ["crash", work] if work == "resume" else [work]:
            command = [sys.executable, __file__, turn, size, url]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        server.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
    return json.loads(output)


def main() -> None:
    if len(sys.argv) > 1:
        print(json.dumps(take_turn(sys.argv[1], int(sys.argv[2]), sys.argv[3])), flush=True)
        # To DBOS this is a crash.
        os._exit(0)
    for database in ["SQLite", "Postgres"]:
        print(f"\n| DBOS on {database} | |\n|---|--:|")
        for turn, labels in ROWS.items():
            work, size = turn.split()
            rounds = [measure(work, size, database) for _ in range(ROUNDS)]
            for label, figures in zip(labels, zip(*rounds)):
                if database == "Postgres" or "WAL" not in label:
                    print(f"| {label} | {statistics.median(figures):.0f} |", flush=True)


if __name__ == "__main__":
    main()
