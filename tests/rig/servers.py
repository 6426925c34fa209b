"""Redis servers with passwords, TLS and Sentinels, which a test may stop, fill and start again."""

import os
from contextlib import suppress
from urllib.parse import quote, urlencode

import redis
import trustme

from rig import until
from rig.site import free_port, redis_server

#: The password has every character that is special in a URL, and a word that tests search the logs for.
PASSWORD = "hunter2/?#@:;,%41+&="
ESCAPED = quote(PASSWORD, safe="")


class Certificates:
    """An authority, with one certificate for 127.0.0.1 that serves both servers and clients."""

    def __init__(self, folder):
        folder.mkdir()
        self.authority, self.own = str(folder / "ca.pem"), str(folder / "own.pem")
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.authority)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.own)
        self.options = {"ssl_ca_certs": self.authority, "ssl_certfile": self.own, "ssl_keyfile": self.own}
        self.query = urlencode(self.options)


class Server:
    """A Redis server or Sentinel. Its port is chosen at once, so that settings can name it before it starts."""

    def __init__(self, *lines, password=None, tls=None, sentinel=False):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._flags = ["--sentinel"] if sentinel else []
        self._lines = ["bind 127.0.0.1", *lines]
        if not sentinel:
            self._lines.insert(0, 'save ""')
        if password:
            self._lines.append(f'requirepass "{password}"')
        if password and not sentinel:
            self._lines.append(f'masterauth "{password}"')
        if tls:
            self._lines += ["port 0", f"tls-port {self.port}", "tls-replication yes"]
            self._lines += [f"tls-cert-file {tls.own}", f"tls-key-file {tls.own}"]
            self._lines += [f"tls-ca-cert-file {tls.authority}"]
        else:
            self._lines += [f"port {self.port}"]
        secure = {"ssl": True, **tls.options} if tls else {}
        self.redis = redis.Redis(
            "127.0.0.1", self.port, password=password, decode_responses=True, protocol=2, retry=None, **secure
        )

    def start(self, site):
        """Start the server. After `site.kill(server.process)`, it restarts on the same port and files."""
        folder = site.folder / f"redis-{self.port}"
        config = folder / "redis.conf"
        if not folder.exists():
            folder.mkdir()
            config.write_text("\n".join([f"dir {folder}", *self._lines, ""]))
            site.closing(self.redis)
        program = os.environ.get("TEST_REDIS_SERVER") or redis_server()
        # With SIGXFSZ ignored, a limit on file size fails a write as a full disk does.
        shell = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
        self.process = site.spawn(*shell, program, str(config), *self._flags, log=folder.name)
        until(self._answers)
        return self

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.redis.ping()


class SentinelGroup:
    """A master and its replica, and a Sentinel that fails over within about two seconds."""

    def __init__(self, tls):
        self.master = Server("repl-diskless-sync-delay 0", password=PASSWORD, tls=tls)
        self.replica = Server(f"replicaof 127.0.0.1 {self.master.port}", password=PASSWORD, tls=tls)
        self.sentinel = Server(
            f"sentinel monitor fleet 127.0.0.1 {self.master.port} 1",
            f'sentinel auth-pass fleet "{PASSWORD}"',
            "sentinel down-after-milliseconds fleet 1000",
            "sentinel failover-timeout fleet 2000",
            password=f"{PASSWORD}2",
            tls=tls,
            sentinel=True,
        )

    def start(self, site):
        self.master.start(site)
        self.replica.start(site)
        # A Sentinel looks for replicas when it starts, and then only every 10 s.
        until(lambda: self.replica.redis.info("replication")["master_link_status"] == "up")
        self.sentinel.start(site)
        until(lambda: self._replica_links() == ["ok"])

    def _replica_links(self):
        return [each["master-link-status"] for each in self.sentinel.redis.sentinel_slaves("fleet")]
