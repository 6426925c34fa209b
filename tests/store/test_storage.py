from fsspec.implementations.memory import MemoryFileSystem

from speechfleet.store import keys
from speechfleet.store.storage import Uploads, filesystem, write_stored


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
