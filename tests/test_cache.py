import os
import signal
import stat

import pytest

from wholeprog import PlanError, cache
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


def test_the_entries_used_longest_ago_go_past_the_limit(folder, monkeypatch):
    monkeypatch.setenv("WHOLEPROG_CACHE_MIB", "1")
    (folder / "kind").mkdir()
    (folder / "kind" / "notes.txt").write_bytes(bytes(1 << 20))
    keys = [cache.cache_key(str(number)) for number in range(200)]
    for number, key in enumerate(keys):
        cache.store("kind", key, bytes(20_000))
        os.utime(folder / "kind" / key, (number, number))
        assert cache.fetch("kind", keys[0]), "the first stays, since it is in use"
    kept = [key for key in keys if cache.fetch("kind", key)]
    assert 35 <= len(kept) <= 60 and kept[1:] == keys[1 - len(kept) :]
    assert (folder / "kind" / "notes.txt").exists(), "it is not the cache's"


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("WHOLEPROG_CACHE_MIB", "4G")
    with pytest.raises(PlanError, match="WHOLEPROG_CACHE_MIB"):
        cache.store("kind", "key", b"")


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_killed_writer_leaves_nothing_for_good(folder, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.setattr(os, "O_TMPFILE", 0)  # so opening the folder fails, as it does on NFS
    (folder / "file").write_bytes(b"old")
    if not (child := os.fork()):
        with replacing(folder / "file") as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert (folder / "file").read_bytes() == b"old"
    assert len(os.listdir(folder)) == (1 if has_nameless_files else 2)
    with replacing(folder / "one") as one:
        one.write(bytes(100_000))
        with replacing(folder / "two"):  # This must not take the first for abandoned.
            pass
    assert sorted(os.listdir(folder)) == ["file", "one", "two"]
