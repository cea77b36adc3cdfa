"""Times no-op calls on two workers of each executor. Prints a line of JSON for each measurement."""

import concurrent.futures
import contextlib
import importlib.util
import json
import resource
import socket
import statistics
import sys
import time

import jobspace


def noop(value):
    return value


@contextlib.contextmanager
def futures_of(pool):
    with pool:
        yield lambda value: pool.submit(noop, value), lambda futures: [future.result() for future in futures]


@contextlib.contextmanager
def ray():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    yield ray.remote(noop).remote, ray.get
    ray.shutdown()


def dask():
    from distributed import Client

    client = Client(n_workers=2, threads_per_worker=1, dashboard_address=None)

    @contextlib.contextmanager
    def session():
        with client:
            yield lambda value: client.submit(noop, value, pure=False), client.gather

    return session()


@contextlib.contextmanager
def parsl():
    import parsl

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2)
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        yield parsl.python_app(noop), lambda futures: [future.result() for future in futures]


@contextlib.contextmanager
def service():
    call = jobspace.Client().service("noop")
    yield lambda value: call(value=value), lambda futures: [future.result()["value"] for future in futures]


def measure(name, session, calls):
    with session as (submit, gather):
        gather([submit(value) for value in range(calls // 20 + 1)])
        trips = []
        for value in range(calls // 30 + 1):
            began = time.perf_counter()
            gather([submit(value)])
            trips.append(time.perf_counter() - began)
        began = time.perf_counter()
        values = gather([submit(value) for value in range(calls)])
        rate = calls / (time.perf_counter() - began)
    assert values == list(range(calls))
    print(json.dumps({"name": name, "rate": rate, "trip": statistics.median(trips)}), flush=True)


def long_map(items):
    with jobspace.Executor() as pool:
        began = time.perf_counter()
        assert sum(pool.map(noop, range(items))) == items * (items - 1) // 2
        rate = items / (time.perf_counter() - began)
    print(json.dumps({"rate": rate, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))


def main(part, size):
    if part == "map":
        return long_map(size)
    if part == "service":
        measure("Function", futures_of(jobspace.Executor()), size)
        return measure("Service", service(), size)
    measure("ProcessPoolExecutor", futures_of(concurrent.futures.ProcessPoolExecutor(2)), size)
    measure("Jobspace", futures_of(jobspace.Executor()), size)
    measure("Jobspace, local", futures_of(jobspace.Executor(2, local=True)), size)
    # These probe the network when they start.
    if part == "all" and [name for _, name in socket.if_nameindex()] == ["lo"]:
        for name, module, start in [("Ray", "ray", ray), ("Parsl", "parsl", parsl), ("Dask", "distributed", dask)]:
            if importlib.util.find_spec(module):
                measure(name, start(), size // 6)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
