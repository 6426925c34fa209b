from fsspec.implementations.memory import MemoryFileSystem

from speechfleet.store import keys
from speechfleet.store.files import storage
from speechfleet.store.files.storage import Uploads, filesystem, write_stored


def test_folder_stays_due_while_storage_refuses_its_files_without_a_word(site, monkeypatch):
    def refuse(*_):
        raise PermissionError

    folder = f"memory://bucket/outputs/{'a' * 32}/"
    write_stored(f"{folder}speech.wav", [b"sound"])
    monkeypatch.setattr(MemoryFileSystem, "rm", lambda *_: [])
    with monkeypatch.context() as policy:
        policy.setattr(MemoryFileSystem, "rm_file", refuse)
        assert (Uploads(site.redis).delete(folder), site.redis.zrange(keys.UPLOADS, 0, -1)) == (
            False,
            [folder],
        )
    assert (Uploads(site.redis).delete(folder), site.redis.zcard(keys.UPLOADS)) == (True, 0)
    files, path = filesystem(folder)
    assert files.find(path) == []


def test_file_written_late_while_its_folder_is_being_deleted_is_deleted_too(site, tmp_path, monkeypatch):
    folder = f"{tmp_path}/outputs/{'a' * 32}/"
    remove_folder = storage._remove_folder

    def write_and_schedule():
        write_stored(f"{folder}sentence", [b"sound"])
        site.redis.zadd(keys.UPLOADS, {folder: 1})

    def remove_as_a_worker_writes(*arguments):
        remove_folder(*arguments)
        monkeypatch.setattr(storage, "_remove_folder", remove_folder)
        write_and_schedule()

    write_and_schedule()
    monkeypatch.setattr(storage, "_remove_folder", remove_as_a_worker_writes)
    Uploads(site.redis).delete_due()
    assert (list(tmp_path.glob("outputs/*/*")), site.redis.zcard(keys.UPLOADS)) == ([], 0)


def test_host_of_a_url_goes_to_its_filesystem_and_no_character_of_its_path_is_special():
    # The WebHDFS filesystem connects only when it is used.
    files, path = filesystem("webhdfs://127.0.0.1:9870/calls/a::b #1?.wav")
    assert (files.url, path) == ("http://127.0.0.1:9870/webhdfs/v1", "/calls/a::b #1?.wav")
    assert filesystem("s3://calls/a::b #1?versionId=2")[1] == "calls/a::b #1?versionId=2"
    assert [filesystem(url)[1] for url in ("s3://calls", "s3://calls/day/")] == ["calls", "calls/day/"]
