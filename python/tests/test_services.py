"""Calls of services, from the package and from a generated client."""

import concurrent.futures
import json
import pathlib
import signal
import subprocess
import sys
import threading

import httpx
import pytest
import tomllib
from conftest import until

import jobspace

PROGRAM = """
    import json, os, shutil, sys, time

    for line in sys.stdin:
        call = json.loads(line)
        time.sleep(call.get("pause", 0))
        if call.get("width") == 13:
            print("about to crash", file=sys.stderr)
            os._exit(3)
        if "parts" in call:
            with open("joined.txt", "w") as joined:
                joined.writelines(open(part).read() for part in call["parts"])
            print(json.dumps({"joined": "joined.txt", "names": [os.path.basename(part) for part in call["parts"]]}))
        else:
            print(json.dumps({"area": call["width"] * call["height"]}))
"""

SITE = f"""
    [services.area]
    command = [{json.dumps(sys.executable)}, "service.py"]
    version = "1.0"
    resident = true
    outputs = {{ area = "float" }}
    inputs.width = "float"
    inputs.height = {{ type = "float", min = 0 }}
    inputs.pause = {{ type = "int", default = 0 }}
    inputs.unit = {{ type = "string", choices = ["m", "ft"], default = "m" }}

    [services.join]
    command = [{json.dumps(sys.executable)}, "service.py"]
    inputs = {{ parts = ["file"] }}
    outputs = {{ joined = "file", names = ["string"] }}
"""


@pytest.fixture
def client(served):
    served.write("service.py", PROGRAM)
    served.taker(site=SITE)
    return jobspace.Client()


def test_a_call_gives_a_future_of_its_own_answer(client):
    area = client.service("area")
    assert [service["name"] for service in client.services()] == ["area", "join"]
    assert area(width=2, height=3).result() == {"area": 6.0}
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        futures = list(threads.map(lambda width: area(width=width / 7, height=1), range(100, 600)))
    assert [future.result()["area"] for future in futures] == [width / 7 for width in range(100, 600)]
    assert [answer["area"] for answer in area.map({"width": 1, "height": n} for n in range(3))] == [0, 1, 2]


@pytest.mark.parametrize("height", ["3", -1, True, None, float("nan"), object(), [1]])
def test_a_bad_argument_is_named_at_once(client, height):
    with pytest.raises(jobspace.Error, match="the argument height"):
        client.service("area")(width=1, height=height)
    assert client.batches() == []


def test_a_crash_fails_one_call_and_a_restart_none(client, served):
    area = client.service("area@1.0")
    futures = [area(width=width, height=1, pause=1) for width in (12, 13, 14)]
    assert futures[0].result() == {"area": 12}
    served.start_server()
    assert futures[2].result() == area(width=14, height=1).result() == {"area": 14}
    with pytest.raises(jobspace.CallFailed, match="about to crash"):
        futures[1].result()


def test_a_service_is_found_once_its_site_is_back_after_a_restart(client, served):
    taker = served.processes[-1]
    taker.send_signal(signal.SIGSTOP)
    served.start_server()
    threading.Timer(1, taker.send_signal, [signal.SIGCONT]).start()
    assert client.service("area")(width=2, height=3).result() == {"area": 6}


def test_a_call_over_rest_waits_for_its_site_after_a_restart(client, served):
    access, taker = tomllib.loads(served.read("share/jobspace/access.toml")), served.processes[-1]
    taker.send_signal(signal.SIGSTOP)
    served.start_server()
    threading.Timer(1, taker.send_signal, [signal.SIGCONT]).start()
    with httpx.Client(headers={"authorization": f"Bearer {access['token']}"}, trust_env=False, timeout=120) as http:
        answer = http.post(f"{access['url']}/v1/spaces/main/services/area/call", json={"width": 2, "height": 3})
    assert answer.json() == {"area": 6}


def test_steady_calls_leave_batches_that_retention_can_purge(client, served, monkeypatch):
    monkeypatch.setattr("jobspace._service_calls.BATCH_CALLS", 4)
    monkeypatch.setattr("jobspace._service_calls.BATCH_SECONDS", 0)
    monkeypatch.setattr("jobspace._service_calls.IDLE_SECONDS", 600)
    for area in client.service("area", max_running=1), client.service("area"):
        assert [answer["area"] for answer in area.map({"width": 1, "height": n} for n in range(10))] == [*range(10)]
    assert [client.batch(number).status()["jobs"] for number in (1, 2, 3, 4)] == [10, 4, 4, 2]
    until("the full batches are closed", lambda: sum(bool(batch.get("open")) for batch in served.space("status")) == 2)


def test_a_returned_file_is_the_next_argument(client, served):
    served.write("a.txt", "a" * 100_000)
    served.write("b/a.txt", "b")
    client.put_data("named", "b/a.txt")
    join = client.service("join")
    first = join(parts=["a.txt", pathlib.Path("b/a.txt")]).result()
    second = join(parts=[first["joined"], "data:named"]).result()
    assert second["names"] == ["joined.txt", "named"]
    assert second["joined"].read() == second["joined"].save("out").read_bytes() == b"a" * 100_000 + b"bb"
    with pytest.raises(FileExistsError):
        second["joined"].save("out")


def test_calls_go_on_after_their_program_has_ended(client, served):
    served.run("import jobspace; jobspace.Client().service('area')(width=2, height=4)")
    assert [job.stdout for job in client.batch(1).results()] == ['{"area":8.0}\n']


def test_a_program_ends_although_its_server_is_gone(client, served):
    script = """
        import os, signal, sys, jobspace
        jobspace.Client().service("area")(width=2, height=4).result()
        os.kill(int(sys.argv[1]), signal.SIGKILL)
    """
    served.run(script, str(served.server.pid))


def test_a_stock_generator_makes_a_working_client(client, served):
    access = tomllib.loads(served.read("share/jobspace/access.toml"))
    for name in "area", "join":
        url = f"{access['url']}/v1/spaces/main/services/{name}/openapi.json"
        document = httpx.get(url, headers={"authorization": f"Bearer {access['token']}"}, trust_env=False).text
        options = [f"--path={served.write(f'{name}.json', document)}", "--meta=none", "--fail-on-warning"]
        subprocess.run(["openapi-python-client", "generate", *options], check=True)
    script = """
        import io, sys
        import area_client.api.default.call as area, area_client.models
        from join_client import AuthenticatedClient, models, types
        from join_client.api.default import call, download, upload

        client = AuthenticatedClient(*sys.argv[1:2], token=sys.argv[2], httpx_args={"trust_env": False})
        print(area.sync(client=client, body=area_client.models.Arguments(width=2, height=3)).area)
        print(area.sync(client=client, body=area_client.models.Arguments(width=2, height=-3)).detail[:19])
        stored = upload.sync(client=client, body=types.File(io.BytesIO(b"one")))
        answer = call.sync(client=client, body=models.Arguments([models.NamedFile("a.txt", stored.hash_), "data:,two"]))
        print(answer.names, download.sync(*answer.joined[4:].split("/"), client=client).payload.read())
    """
    printed = served.run(script, access["url"], access["token"])
    assert printed == "6.0\nthe argument height\n['a.txt', 'parts'] b'onetwo'\n"
