"""The fleet beside a user's own Celery app, in one database and one process."""

import sys

from rig import until
from rig.site import UNITS, Site
from speechfleet.store import keys


def test_neither_app_disturbs_the_other_and_callbacks_run_in_the_users(tmp_path):
    # The fleet's worker imports the user's tasks too, through its loader.
    with Site(tmp_path, tables=UNITS.replace("rig.loaders", "rig.own_app")) as site:
        site.env["OWN_URL"] = site.url
        site.worker()
        celery = [sys.executable, "-m", "celery", "-A", "rig.own_app"]
        site.spawn(*celery, "worker", "-c", "2", "--without-mingle", log="own", env={"OWN_WORKER": "mine"})
        app = site.producer()
        app.send_task("mine.slow", ignore_result=True)
        until(lambda: site.lines("slow"))
        # Backdate the task by a minute, which is past the fleet's visibility timeout and within Celery's default.
        ((tag, began),) = site.redis.zrange("unacked_index", 0, -1, withscores=True)
        site.redis.zadd("unacked_index", {tag: began - 60})
        app.send_task("mine.ask", ignore_result=True)
        until(lambda: len(site.lines("callback")) == 2 and site.lines("asked"))
        name, prefetch, failed = site.lines("asked")[0].split()
        assert name == "mine"
        assert prefetch == "4"
        assert sorted(site.lines("callback")) == sorted(["mine good", f"mine {failed}"])
        assert len(app.control.ping(timeout=2)) == len(site.fleet._transport.app.control.ping(timeout=1)) == 1
        assert site.lines("slow") == ["began"]
        assert site.redis.zscore("unacked_index", tag) == began - 60
        assert [worker.name for worker in site.fleet.status().workers] == ["w1"]
        assert site.redis.hlen(keys.UNACKED) == 0
