import os
import stat

import pytest

from wholeprog import cache
from wholeprog.files import replacing


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLEPROG_CACHE", str(tmp_path))
    return tmp_path


def test_an_entry_is_built_once():
    built = []
    for _ in range(2):
        assert cache.cached("kind", "key", lambda: built.append(1) or b"payload") == b"payload"
    assert built == [1]


def test_every_truncation_and_flip_is_a_miss(folder):
    cache.store("kind", "key", b"payload")
    path = folder / "kind" / "key"
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.fetch("kind", "key") is None


def test_an_unwritable_cache_is_no_error(folder):
    (folder / "kind").write_text("a file where the folder should be")
    assert cache.cached("kind", "key", lambda: b"payload") == b"payload"


def test_keys_keep_their_parts_apart():
    assert cache.cache_key("ab", "c") != cache.cache_key("a", "bc")


def test_a_replaced_file_keeps_its_permissions(folder):
    path = folder / "private"
    path.touch(0o600)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_stays_a_pipe(folder):
    path = folder / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(path, durable=True) as file:
            file.write(b"through")
        assert reader.read() == b"through"
    assert path.is_fifo()
