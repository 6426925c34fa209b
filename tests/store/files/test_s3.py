"""Storage on a real S3 server, SeaweedFS from conda-forge, with just the rights that the manual lists."""

import http.server
import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from textwrap import dedent

import numpy as np
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from rig import ROOT, conda, media, until, words
from rig.site import Site
from speechfleet.store import keys

KEY, SECRET = "fleet", "confidential-key"


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def documented_rights():
    """The manual's rights as a bucket policy, since SeaweedFS can't attach a policy to a user in its settings file."""
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/fleet.md").read_text(), re.DOTALL)
    policy = json.loads(text.replace("bucket/path", "audio/fleet").replace(":::bucket", ":::audio"))
    # On AWS, `s3:PutObject` covers each call of a multipart upload. SeaweedFS has an action for each, and checks a
    # listing against its prefix instead of its bucket.
    multipart = ["s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"]
    for each in policy["Statement"]:
        each["Action"] += multipart if "s3:PutObject" in each["Action"] else []
        each["Resource"] += ["arn:aws:s3:::audio/*"] if "s3:ListBucket" in each["Action"] else []
    inputs = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::audio/calls/*"]}
    return json.dumps(
        policy | {"Statement": [each | {"Principal": "*"} for each in (*policy["Statement"], inputs)]}
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    names = [
        f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
        for name, actions in (("admin", ["Admin"]), (KEY, []))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=.",
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
    ]
    options += ["-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0", "-master.telemetry=false"]
    options += ["-master.raftHashicorp", "-master.electionTimeout=1s"]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with Site(folder, 'storage_url = "s3://audio/fleet"') as site:
        weed = conda.program("weed", "seaweedfs")
        site.spawn(weed, "server", *options, *(f"-{name}={port}" for name, port in ports.items()), log="weed")
        site.env |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        site.env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
        client = Session().create_client("s3", "us-east-1", None, True, None, endpoint, "admin", SECRET)
        site.s3 = site.closing(client)

        def is_up():
            with suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket="audio")
            with suppress(BotoCoreError, ClientError):
                return client.put_object(Bucket="audio", Key="probe", Body=b"x" * 10_000)

        until(is_up, 120)
        client.put_bucket_policy(Bucket="audio", Policy=documented_rights())
        site.worker(env={"SPEECHFLEET_INPUT_ROOTS": "s3://audio/calls"})
        yield site


def stored(site):
    files = site.s3.list_objects_v2(Bucket="audio", Prefix="fleet/").get("Contents", [])
    unfinished = site.s3.list_multipart_uploads(Bucket="audio").get("Uploads", [])
    return [each["Key"] for each in files + unfinished if not each["Key"].endswith("/")]


@pytest.mark.slow
def test_signed_link_is_copied_at_once_and_its_parts_are_read_from_s3(site, tmp_path):
    media.save(tmp_path / "a b#1.wav", np.tile(np.append(media.speech(), media.silence(60)), 3))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request).start()
        sent = site.run(
            "transcribe", f"http://127.0.0.1:{server.server_port}/a%20b%231.wav?sig=secret", "--detach"
        )
    assert words(site.fleet.job(sent.stdout.strip()).result(120).text) == words(media.TEXT) * 3
    until(lambda: not stored(site))
    assert "secret" not in sent.stderr + site.log("w1")
    assert not (site.data / "storage").exists()


def test_bare_producer_names_only_what_is_in_the_roots(site, sample):
    for key in ("calls/a.wav", "private/a.wav"):
        site.s3.put_object(Bucket="audio", Key=key, Body=sample.read_bytes())
    send = partial(site.producer().send_task, "speechfleet.transcribe", queue="unit.asr")
    ids = [
        send(kwargs={"audio": f"s3://audio/{key}"}).id
        for key in ("calls/a.wav", "private/a.wav", "calls/b.wav")
    ]
    until(lambda: site.redis.exists(*map(keys.result, ids)) == 3, 120)
    jobs = [site.fleet.job(job_id).info() for job_id in ids]
    assert [job.error and job.error.code for job in jobs] == [None, "invalid_request", "input_missing"]


def test_failed_jobs_copy_stays_until_it_is_deleted(site):
    job_id = site.run("transcribe", "-", "--detach", stdin="not audio").stdout.strip()
    until(lambda: site.redis.ttl(keys.record(job_id)) > 0)
    assert len(stored(site)) == 1
    assert (site.run("jobs", "delete", job_id).returncode, stored(site)) == (0, [])


def test_blocks_of_a_producer_that_died_are_removed(site):
    site.s3.create_multipart_upload(Bucket="audio", Key="fleet/inputs/dead/a.wav")
    assert stored(site) == ["fleet/inputs/dead/a.wav"]
    site.redis.zadd(keys.UPLOADS, {"s3://audio/fleet/inputs/dead/a.wav": 1})
    until(lambda: not stored(site))


def test_parts_of_an_upload_have_one_size_and_the_rights_end_at_the_path(site):
    script = """
        import sys, s3fs
        from speechfleet.store.files import storage
        call = s3fs.S3FileSystem._call_s3
        async def noting(self, method, *args, **options):
            if method == "upload_part":
                print(len(options["Body"]))
            return await call(self, method, *args, **options)
        s3fs.S3FileSystem._call_s3 = noting
        storage.write_stored(sys.argv[1], [bytes(size * 10**6) for size in (3, 4, 7, 1, 2)])
    """
    inside, outside = (
        subprocess.run(
            [sys.executable, "-c", dedent(script), url], env=site.env, capture_output=True, text=True
        )
        for url in ("s3://audio/fleet/a", "s3://audio/elsewhere/a")
    )
    site.s3.delete_object(Bucket="audio", Key="fleet/a")
    assert list(map(int, inside.stdout.split())) == [5 * 2**20] * 3 + [17 * 10**6 - 15 * 2**20]
    assert "storage_failed" in outside.stderr


def test_wrong_credentials_refuse_the_job_clearly(site, sample):
    refused = site.run("transcribe", sample, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert (refused.returncode, "storage_failed" in refused.stderr, "Traceback" in refused.stderr) == (
        3,
        True,
        False,
    )


@pytest.mark.slow
def test_speech_and_voices_are_written_to_s3_and_deleted_from_it(site, sample):
    job_id = site.run("speak", media.TEXT, "--format", "flac", "--detach").stdout.strip()
    assert site.run("jobs", "wait", job_id, "--out", "a.flac").returncode == 0
    speech = site.fleet.job(job_id).result()
    samples, rate = media.decode(str(site.folder / "a.flac"))
    assert len(samples) / rate == pytest.approx(speech.duration, abs=0.001)
    until(lambda: stored(site) == [speech.audio.removeprefix("s3://audio/")])
    assert site.run("voices", "add", "Ann", sample).returncode == 0
    assert len(stored(site)) == 2
    for command in (["jobs", "delete", job_id], ["voices", "remove", "Ann"]):
        assert site.run(*command).returncode == 0
    assert stored(site) == []


@pytest.mark.slow
def test_batch_reads_a_prefix_and_a_manifest_in_place_and_redoes_a_changed_object(site, sample):
    def put(key, body):
        site.s3.put_object(Bucket="audio", Key=f"calls/batch/{key}", Body=body)

    def batch(source):
        return site.run("batch", f"s3://audio/calls/batch/{source}", "--out", "out").stdout.partition(
            " failed"
        )[0]

    silence = media.save(site.folder / "silence.wav", media.silence(0.2)).read_bytes()
    for key, body in {
        "x/": b"",
        "x/a [1].wav": silence,
        "b.wav": silence,
        "list.csv": b"audio\nb.wav",
    }.items():
        put(key, body)
    assert [batch(""), batch("list.csv")] == ["2 done, 0 done before, 0", "0 done, 1 done before, 0"]
    put("x/a [1].wav", sample.read_bytes())
    assert batch("") == "1 done, 1 done before, 0"
    assert words((site.folder / "out/x/a [1].txt").read_text()) == words(media.TEXT)
    assert "upload" not in json.loads(site.redis.hget(keys.record(site.fleet.jobs()[0].id), "order"))


def test_manifests_files_are_checked_by_one_listing(site, tmp_path):
    for at in range(30):
        site.s3.put_object(Bucket="audio", Key=f"calls/many/{at:02}.wav", Body=bytes(at))
    script = """
        import pathlib, sys, s3fs
        from speechfleet.client.batch.database import open_database
        from speechfleet.client.batch.file_versions import read_version
        from speechfleet.client.batch.file_versions import FileVersions
        urls = [f"s3://audio/calls/many/{at:02}.wav" for at in range(30)]
        alone, call = list(map(read_version, urls)), s3fs.S3FileSystem._call_s3
        async def noting(self, method, *args, **options):
            print(method)
            return await call(self, method, *args, **options)
        s3fs.S3FileSystem._call_s3 = noting
        s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(noting)
        with open_database(pathlib.Path(sys.argv[1])) as database:
            assert list(map(FileVersions(database).of, urls)) == alone
    """
    calls = subprocess.check_output([sys.executable, "-c", dedent(script), tmp_path], env=site.env, text=True)
    assert calls.split() == ["list_objects_v2"]


@pytest.mark.slow
def test_second_machine_shares_only_redis_and_s3(site, tmp_path):
    site.run("evict", "--all", "--hold", "60")
    site.worker(
        "far", env={"SPEECHFLEET_DATA_DIR": "far", "SPEECHFLEET_UNITS__ASR__MODEL": "openai/whisper-tiny"}
    )
    site.gateway(env={"SPEECHFLEET_DATA_DIR": "front", "SPEECHFLEET_STORAGE_URL": "unused"})
    audio = media.save(tmp_path / "a.wav", np.append(media.speech(), media.silence(40))).read_bytes()
    response = site.http.post("/v1/audio/transcriptions", files={"file": audio})
    assert words(response.json()["text"])[:3] == words(media.TEXT)[:3]
    assert site.fleet.job(response.headers["x-request-id"]).info().worker == "far"
    assert [name for name in ("far/storage", "front", "unused") if (site.folder / name).exists()] == []
