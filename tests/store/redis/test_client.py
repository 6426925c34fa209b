"""Reaching Redis: with passwords, TLS and Sentinels, through restarts, and when it is full."""

import asyncio
import json
import signal
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest
import redis
from celery import Celery, chord
from kombu import pools

from rig import until
from rig.servers import ESCAPED, PASSWORD, Certificates, SentinelGroup, Server
from rig.site import Site, free_port
from speechfleet.client import Fleet
from speechfleet.contract import FleetUnreachable, SettingsError
from speechfleet.contract.redis_address import read_address
from speechfleet.contract.urls import without_secrets
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.app import FleetApp
from speechfleet.store import keys
from speechfleet.store.redis.client import RETRY_FOR_EVER, connect, redis_errors, run_script
from speechfleet.store.redis.pools import make_async_client
from speechfleet.store.redis.unsafe_settings import find_unsafe_settings

TABLES = """
[residency]
sweep_seconds = 0.5
[units.echo]
kind = "function"
loader = "rig.loaders:load"
"""
CELERY = [sys.executable, "-m", "celery", "-A", "speechfleet.tasks"]
DURABLE = ("appendonly yes", "appendfsync always")


@contextmanager
def site_on(folder, url, *servers, top=""):
    with Site(folder, f'redis_url = "{url}"\n{top}', TABLES, embedded=True) as site:
        for server in servers:
            server.start(site)
        site.fleet = site.closing(Fleet(config=site.config))
        yield site


def patiently(action):
    """Retry an action through any outage, until it returns a true value."""

    def attempt():
        with suppress(FleetUnreachable, OSError):
            return action()

    return until(attempt)


def echo(site, value):
    job = patiently(lambda: site.fleet.call("echo", value))
    assert patiently(lambda: job.result(30)).value == value
    return job


def blocks_on_asyncio(site):
    """Whether a blocking read works on redis.asyncio. If it failed, AsyncFleet would only poll."""

    async def read():
        async with make_async_client(load_settings(site.config).redis_url, 1) as client:
            return await client.rpush("list", "x") and await client.blpop(["list"], 1)

    return tuple(asyncio.run(read())) == ("list", "x")


def celery_result(client, job_id):
    return json.loads(until(lambda: client.get(f"celery-task-meta-{job_id}")))


def beat_ticks(client):
    def runs():
        return json.loads(client.hget(f"{keys.BEAT}sweep", "meta") or "{}").get("total_run_count", 0)

    before = runs()
    return until(lambda: runs() > before)


def start_flower(site):
    port = free_port()
    site.start("flower", "--port", str(port), log="flower", env={"FLOWER_UNAUTHENTICATED_API": "1"})

    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as page:
            return page.read().decode()

    return lambda path: patiently(lambda: get(path))


def flower_sees_a_new_job(site, flower):
    sent = set()

    def seen():
        sent.add(echo(site, "seen").id)
        return sent & json.loads(flower("api/tasks?state=SUCCESS")).keys()

    return until(seen)


def flower_counts_queues(flower):
    def queues():
        flower("api/workers?refresh=1")
        return {
            each["name"]: each["messages"]
            for each in json.loads(flower("api/queues/length"))["active_queues"]
        }

    return until(lambda: queues().get("unit.echo") == 0)


def logs(site):
    return "".join(path.read_text() for path in site.folder.glob("*.log") if "redis" not in path.name)


@pytest.mark.parametrize(
    "url",
    [
        f"sentinel://me:{ESCAPED}@a,b:5/3?master_name=m&sentinel_password={ESCAPED}",
        f"sentinel://me:{ESCAPED}@a;sentinel://me:{ESCAPED}@b:5/3?master_name=m&sentinel_password={ESCAPED}",
        f"sentinel://a:26379/3?master_name=m;sentinel://me:{ESCAPED}@b:5/3?sentinel_password={ESCAPED}",
    ],
)
def test_sentinels_are_listed_in_our_way_or_in_celerys(url):
    address = read_address(load_settings(redis_url=url).redis_url)
    assert (address.hosts, address.db, address.master_name) == ((("a", 26379), ("b", 5)), 3, "m")
    assert (address.username, address.password, address.sentinel_password) == ("me", PASSWORD, PASSWORD)
    assert "hunter2" not in without_secrets(url) + repr(address)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("sentinel://:hunter2@a,b/0", "master_name=NAME"),
        ("sentinel://:hunter2@a,/0?master_name=m", "must look like"),
        ("redis://:hunter2@a,b/0", "sentinel://"),
        ("redis://:hunter2@a/0?ssl_ca_certs=ca.pem", "rediss://"),
        ("redis://:hunter2/x@a/0", "%2F"),
        ("redis://:1?hunter2@a/0", "%3F"),
        ("redis://:1#hunter2@a/0", "%23"),
        ("redis://:hunter2@a/0?socket_timout=1", "socket_timout"),
        ("redis://:hunter2@a/0?socket_timeout=soon", "socket_timeout"),
        ("rediss://:hunter2@a/0?ssl_ca_certs=missing.pem", "missing.pem"),
        ("rediss://:hunter2@a/0?ssl_cert_reqs=maybe", "maybe"),
    ],
)
def test_bad_url_is_a_settings_error_that_hides_the_password(url, advice):
    with pytest.raises(SettingsError, match=advice) as raised:
        Fleet(redis_url=url)
    assert "hunter2" not in str(raised.value)


def test_wrong_login_or_certificate_is_refused_at_once_with_advice(tmp_path):
    tls, other = Certificates(tmp_path / "tls"), Certificates(tmp_path / "other")
    servers = SentinelGroup(tls)
    at, sentinel = f"127.0.0.1:{servers.master.port}/0", f"127.0.0.1:{servers.sentinel.port}/0?{tls.query}"
    login, wrong = f":{ESCAPED}@", f"rediss://:hunter2@{at}?{tls.query}"
    cases = {
        wrong: "user and password",
        f"rediss://{at}?{tls.query}": "user and password",
        f"rediss://{login}{at}": "ssl_ca_certs",
        f"rediss://{login}{at}?{other.query}": "ssl_ca_certs",
        f"rediss://{login}localhost:{servers.master.port}?{tls.query}": "must name this host",
        f"sentinels://{login}{sentinel}&master_name=fleet&sentinel_password=hunter2": "sentinel_password",
        f"sentinels://{login}{sentinel}&master_name=flee&sentinel_password={ESCAPED}2": "master_name",
        f"rediss://{login}{at}?ssl_ca_certs={tls.authority}": "ssl_certfile",
    }
    with site_on(tmp_path, wrong, servers) as site:
        for url, advice in cases.items():
            # If the refusal were retried, this many tries would outlast the test.
            with pytest.raises(FleetUnreachable, match=advice) as raised, redis_errors(url):
                site.closing(connect(url, retries=10_000)).ping()
            assert "hunter2" not in str(raised.value)
        started = {name: site.start(name, log=name) for name in ("status", "worker")}
        started |= {
            f"celery-{name}": site.spawn(*CELERY, name, log=f"celery-{name}") for name in ("worker", "beat")
        }
        for name, process in started.items():
            assert process.wait(30) == 3
            assert "user and password" in site.log(name)
        assert "hunter2" not in logs(site)
        assert "Traceback" not in logs(site)


@pytest.mark.slow
def test_fleet_on_tls_with_an_acl_user_rides_out_a_restart_and_shows_no_password(tmp_path):
    tls = Certificates(tmp_path / "tls")
    user = f'user fleet on ">{PASSWORD}" ~* &* +@all -@dangerous'
    server = Server(user, *DURABLE, password="another", tls=tls)
    url = f"rediss://fleet:{ESCAPED}@127.0.0.1:{server.port}/0?{tls.query}"
    with site_on(tmp_path, url, server) as site:
        flower = start_flower(site)
        processes = [site.spawn(*CELERY, "beat", log="beat"), site.worker()]
        assert celery_result(server.redis, echo(site, 1).id)["result"]["value"] == 1

        site.kill(server.process)
        # By its third try, Celery's own wait would be 6 s.
        until(lambda: site.log("w1").count("Cannot connect") >= 3)
        server.start(site)
        back = time.monotonic()
        job = echo(site, 2)
        assert time.monotonic() - back < 5
        assert celery_result(server.redis, job.id)["result"]["value"] == 2
        assert beat_ticks(server.redis)
        assert blocks_on_asyncio(site)
        assert flower_sees_a_new_job(site, flower)
        assert flower_counts_queues(flower)
        assert [each.poll() for each in processes] == [None, None]

        shown = flower("api/workers?refresh=1") + flower("broker")
        assert "broker_transport_options" in shown
        assert "insecure" not in logs(site)
        assert "hunter2" not in shown + logs(site)


@pytest.mark.slow
def test_fleet_follows_a_sentinel_failover(tmp_path):
    tls = Certificates(tmp_path / "tls")
    servers, dead = SentinelGroup(tls), Server()
    hosts = f"127.0.0.1:{dead.port},127.0.0.1:{servers.sentinel.port}"
    query = f"master_name=fleet&sentinel_password={ESCAPED}2&{tls.query}"
    # Flower's Broker page asks only the first Sentinel, so only the results' list starts with a dead one.
    url = f"sentinels://:{ESCAPED}@127.0.0.1:{servers.sentinel.port}/0?{query}"
    results = f"sentinels://:{ESCAPED}@{hosts}/1?{query}"
    with site_on(tmp_path, url, servers, top=f'result_url = "{results}"') as site:
        flower = start_flower(site)
        processes = [site.start("beat", log="beat"), site.worker()]
        first = echo(site, 1)
        assert beat_ticks(servers.master.redis)
        held = site.closing(site.closing(connect(url, RETRY_FOR_EVER)).client())
        held.set("before", 1)
        assert held.wait(1, 5000) == 1

        site.kill(servers.master.process)
        assert held.incr("before") == 2
        assert first.state == "succeeded"
        job = echo(site, 2)
        assert celery_result(site.closing(connect(results, 0)), job.id)["result"]["value"] == 2
        assert beat_ticks(servers.replica.redis)
        assert blocks_on_asyncio(site)
        assert flower_sees_a_new_job(site, flower)
        assert flower_counts_queues(flower)
        assert [each.poll() for each in processes] == [None, None]
        assert "hunter2" not in flower("api/workers?refresh=1") + flower("broker") + logs(site)


def test_client_leaves_a_master_that_was_replaced_but_still_takes_writes(tmp_path):
    servers = SentinelGroup(tls=None)
    query = f"master_name=fleet&sentinel_password={ESCAPED}2"
    url = f"sentinel://:{ESCAPED}@127.0.0.1:{servers.sentinel.port}?{query}"
    with site_on(tmp_path, url, servers) as site:
        client = site.closing(connect(url, retries=1))
        assert client.info("server")["tcp_port"] == servers.master.port
        servers.sentinel.redis.execute_command("SENTINEL", "FAILOVER", "fleet")
        until(lambda: client.info("server")["tcp_port"] == servers.replica.port)
        assert servers.master.redis.info("replication")["role"] == "master"

        site.kill(servers.sentinel.process)
        until(lambda: client.incr("without Sentinels") > 40)


def test_full_redis_takes_what_insists_with_the_usual_replies(tmp_path):
    server = Server()
    with site_on(tmp_path, server.url, server) as site:
        client = site.closing(connect(server.url, 0))
        server.redis.config_set("maxmemory", 1)
        assert (client.set("text", "é", nx=True), client.set("text", "x", nx=True)) == (True, None)
        for transaction in (True, False):
            key = f"hash {transaction}"
            batch = client.pipeline(transaction).get("text").hset(key, "a", 1).expire(key, 60).hgetall(key)
            assert batch.get("missing").execute() == ["é", 1, True, {"a": "1"}, None]
            assert client.ttl(key) > 0
        add = client.register_script("return redis.call('INCRBY', KEYS[1], ARGV[1])")
        assert add(["count"], [2]) == 2
        assert add(["count"], [3], client.pipeline()).execute() == [5]
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            client.lpush("text", 1)

        with pytest.raises(FleetUnreachable, match="redis_full.*maxmemory"), redis_errors(server.url):
            run_script(client, "store_results", [], 0, "job", 1, 0, "refused", despite_full_memory=False)
        assert client.get("celery-task-meta-job") is None
        run_script(client, "store_results", [], 0, "job", 1, 0, "kept")
        assert client.get("celery-task-meta-job") == "kept"


def test_full_redis_refuses_new_jobs_while_a_new_worker_drains_the_accepted(tmp_path):
    server = Server("maxmemory-policy noeviction")
    with site_on(tmp_path, server.url, server) as site:
        jobs = [site.fleet.call("echo", number) for number in range(20)]
        failing = site.fleet.call("echo", {"raise": "on purpose"})
        site.url = server.url
        step = site.producer().signature("speechfleet.call", kwargs={"unit": "echo"}, queue="unit.echo")
        joined = chord([step.clone(kwargs={"payload": number}) for number in (1, 2)], step.clone())().id
        server.redis.config_set("maxmemory", 1)
        with pytest.raises(FleetUnreachable, match="redis_full.*maxmemory"):
            site.fleet.call("echo", "refused")

        beat = site.start("beat", log="beat")
        worker = site.spawn(*CELERY, "worker", "--hostname=w1", log="w1")
        assert [job.result(30).value for job in jobs] == list(range(20))
        assert [celery_result(server.redis, job.id)["result"]["value"] for job in jobs] == list(range(20))
        assert celery_result(server.redis, failing.id)["status"] == "FAILURE"
        assert [each["value"] for each in celery_result(server.redis, joined)["result"]["value"]] == [1, 2]
        assert beat_ticks(server.redis)
        assert (beat.poll(), worker.poll()) == (None, None)
        assert "Traceback" not in logs(site)
        assert site.log("w1").count("has no persistence") == 1

        server.redis.config_set("maxmemory", 0)
        echo(site, "room again")
        until(lambda: site.fleet._transport.app.control.ping(timeout=0.5, limit=1))


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit on file size")
def test_workers_wait_while_redis_takes_no_writes(tmp_path):
    server, nobody = Server("appendonly yes"), Server()
    with site_on(tmp_path, server.url, server) as site:
        processes = [site.start("beat", log="beat"), site.worker()]
        accepted = site.fleet.call("echo", {"note": str(tmp_path / "ran"), "until": str(tmp_path / "go")})
        waiting = site.fleet.call("echo", "waiting")
        until(lambda: site.lines("ran"))

        disk, limit = psutil.Process(server.process.pid), psutil.RLIMIT_FSIZE
        room = disk.rlimit(limit)
        disk.rlimit(limit, (0, room[1]))
        until(lambda: server.redis.info("persistence")["aof_last_write_status"] == "err")
        (tmp_path / "go").touch()
        with pytest.raises(FleetUnreachable, match="redis_full.*disk"):
            site.fleet.call("echo", "refused")
        disk.rlimit(limit, room)
        patiently(lambda: accepted.result(30))
        assert patiently(lambda: waiting.result(30)).value == "waiting"
        assert len(site.lines("ran")) == 1

        for start, end, reason in (
            (f"REPLICAOF 127.0.0.1 {nobody.port}", "REPLICAOF NO ONE", "read only replica"),
            ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "NOREPLICAS"),
        ):
            until(
                lambda: any(
                    each["cmd"] == "brpop" and "b" in each["flags"] for each in server.redis.client_list()
                )
            )
            server.redis.execute_command(*start.split())
            until(lambda: any("Cannot connect" in line and reason in line for line in site.lines("w1.log")))  # noqa: B023
            server.redis.execute_command(*end.split())
            echo(site, reason)
        assert beat_ticks(server.redis)
        assert "Traceback" not in site.log("w1")
        assert [each.poll() for each in processes] == [None, None]


@pytest.mark.parametrize(("verb", "options"), [("ack", {}), ("reject", {"requeue": True})])
def test_message_that_cannot_be_settled_still_frees_its_slot(tmp_path, verb, options):
    server = Server()
    with site_on(tmp_path, server.url, server) as site:
        site.fleet.call("echo", 1)
        channel = site.closing(site.fleet._transport.app.connection()).default_channel
        channel.basic_qos(prefetch_count=1)
        message = channel.basic_get("unit.echo")
        assert not channel.qos.can_consume()
        server.redis.config_set("min-replicas-to-write", 1)
        with pytest.raises(redis.ConnectionError, match="NOREPLICAS"):
            getattr(message, verb)(**options)
        assert channel.qos.can_consume()
        assert server.redis.hlen(keys.UNACKED) == 1


def test_risks_are_found_with_whatever_commands_are_allowed(tmp_path):
    server = Server("maxmemory-policy allkeys-lru")
    with site_on(tmp_path, server.url, server) as site:

        def risks(*forbidden):
            server.redis.execute_command("ACL", "SETUSER", "fleet", "on", ">word", "+@all", *forbidden)
            client = site.closing(connect(f"redis://fleet:word@127.0.0.1:{server.port}", 0))
            return " ".join(find_unsafe_settings(client))

        for forbidden in ((), ("-info",)):
            assert "is allkeys-lru" in risks(*forbidden)
            assert "no persistence" in risks(*forbidden)
        assert "is allkeys-lru" in risks("-config")
        assert "no append-only file" in risks("-config")
        assert risks("-info", "-config") == ""
        server.redis.config_set("maxmemory-policy", "noeviction")
        server.redis.config_set("save", "3600 1")
        assert risks().startswith("keeps snapshots only")
        server.redis.config_set("appendonly", "yes")
        assert "its appendfsync is everysec" in risks()
        server.redis.config_set("appendfsync", "always")
        assert risks() == ""


def test_beat_waits_for_redis_and_stores_its_schedule_again_when_that_is_lost(tmp_path):
    server = Server()
    with site_on(tmp_path, server.url) as site:
        beat = site.spawn(*CELERY, "beat", log="beat")
        until(lambda: "waits for them" in site.log("beat"))
        for _ in range(2):
            server.start(site)
            assert beat_ticks(server.redis)
            site.kill(server.process)
        assert beat.poll() is None
        beat.send_signal(signal.SIGTERM)
        assert beat.wait(30) == 0


def test_client_that_waits_for_ever_outlasts_thousands_of_tries(monkeypatch):
    waits = []
    monkeypatch.setattr("redis.retry.sleep", waits.append)

    def attempt():
        if len(waits) < 2000:
            raise redis.ConnectionError

    with connect(f"redis://127.0.0.1:{free_port()}/0", RETRY_FOR_EVER) as client:
        client.get_retry().call_with_retry(attempt, lambda _: None)
    assert (len(waits), max(waits)) == (2000, 1)


def test_users_own_celery_app_keeps_its_transport_and_its_pool_limit(monkeypatch):
    monkeypatch.setattr(pools, "_limit", [3])
    url = f"redis://127.0.0.1:{free_port()}/0"
    with (
        FleetApp(lambda: load_settings(redis_url=url)) as ours,
        Celery(broker=url, set_as_current=False) as own,
    ):
        assert ours.pool.limit == pools.get_limit() == 3
        assert type(own.connection().transport).__module__ == "kombu.transport.redis"
