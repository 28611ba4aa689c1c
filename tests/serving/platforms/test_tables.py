import gc
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.cli import files
from deployments.cli.main import _parser
from serving.errors import ServingError
from serving.loaders.base import LoadOptions, find_loader
from serving.loaders.table import keys as key_arrays
from serving.loaders.table.files import Archive
from serving.storage import open_store
from tests.support import stores
from tests.support.engine import run
from tests.support.inprocess import InProcess
from tests.support.models import write_table
from tests.support.server import REPOSITORY, Traffic, until

WORDS = st.text("aé\0", max_size=10).filter(lambda word: not word.endswith("\0"))
KEYS = st.sampled_from([WORDS, st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9)])


def save(folder, rows, name="table.npz", **more):
    folder.mkdir(parents=True)
    np.savez(
        folder / name, keys=list(rows), values=np.float32([[v, -v] for v in rows.values()]), **more
    )
    return folder


def publish(*arguments):
    files.publish(_parser().parse_args(["publish", *map(str, arguments)]))


def look_up(path, keys, shards=1):
    is_text = isinstance(keys[0], str)
    asked = np.array([k.encode() for k in keys], object) if is_text else np.int64(keys)
    answers = [
        run(find_loader("lookup_table").load(path, LoadOptions(shards=shards, shard=n)), keys=asked)
        for n in range(shards)
    ]
    assert sum(each["found"] for each in answers).max() <= 1
    values, found = (sum(each[name] for each in answers) for name in ("values", "found"))
    assert not values[found == 0].any()
    return {key: value[0] for key, value, has in zip(keys, values, found, strict=True) if has}


@given(
    KEYS.flatmap(
        lambda keys: st.lists(
            st.dictionaries(keys, st.integers(1, 3), min_size=1), min_size=1, max_size=4
        )
    ),
    st.integers(1, 3),
)
def test_shards_of_a_chain_of_deltas_hold_just_the_last_table(tmp_path_factory, tables, shards):
    root = tmp_path_factory.mktemp("chain")
    for number, rows in enumerate(tables):
        publish(save(root / f"export{number}", rows), root / "m", *["--delta"] * bool(number))
    keys = [key for rows in tables for key in rows]
    keys += [key + tail for key in keys if isinstance(key, str) for tail in ("\0", "a" * 30)]
    assert look_up(root / f"m/{len(tables)}", keys, shards) == tables[-1]


def test_keys_whose_hashes_collide_are_told_apart(tmp_path, monkeypatch):
    hashes = key_arrays.hashes
    monkeypatch.setattr(
        key_arrays, "hashes", lambda keys, seed=0: hashes(keys, seed) * np.uint64(seed)
    )
    assert look_up(save(tmp_path / "1", {"a": 1, "b": 2}), ["a", "b", "c"]) == {"a": 1, "b": 2}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_any_layout_of_the_file_is_read(write, tmp_path):
    values = np.asfortranarray(np.arange(24).reshape(4, 2, 3))
    write(tmp_path / "table.npz", keys=np.array([3, 2**64 - 1, 1, 0], ">u8"), values=values)
    got = run(find_loader("lookup_table").load(tmp_path, LoadOptions()), keys=np.int64([1, 3, -1]))
    assert (got["values"][:2].tolist(), got["found"].tolist()) == (
        values[[2, 0]].tolist(),
        [True, True, False],
    )


def test_a_shard_never_holds_the_whole_table(tmp_path):
    np.savez(tmp_path / "table.npz", keys=np.arange(200_000), values=np.ones((200_000, 128), "f"))
    tracemalloc.start()
    find_loader("lookup_table").load(tmp_path, LoadOptions(shards=8, shard=0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * (tmp_path / "table.npz").stat().st_size


def test_a_delta_holds_only_the_changes_and_needs_its_own_base(tmp_path, capsys):
    base = tmp_path / "m"
    publish(save(tmp_path / "a", {1: 1, 2: 2, 3: 3}), base)
    publish(save(tmp_path / "b", {1: 1, 2: 5}), base, "--delta")
    assert "1 rows changed and 1 removed since version 1" in capsys.readouterr().out
    publish(save(tmp_path / "c", {4: 4}, "delta.npz", removed=[1]), base, "--delta")
    assert look_up(base / "3", [1, 2, 3, 4]) == {2: 5, 4: 4}
    with pytest.raises(ServingError, match="also `removed`"):
        publish(save(tmp_path / "d", {4: 4}, "delta.npz", removed=[4]), base, "--delta")
    shutil.rmtree(base / "1")
    with pytest.raises(ServingError, match="delta on version 1, which is missing"):
        publish(tmp_path / "b", base, "--delta")
    save(base / "1", {1: 1, 2: 2, 3: 4})
    with pytest.raises(ServingError, match="version 1, has changed"):
        look_up(base / "3", [1])


def test_a_delta_of_format_1_opens():
    assert look_up(REPOSITORY / "tests/fixtures/delta-format-1/2", ["a", "b", "c"]) == {
        "b": 5,
        "c": 3,
    }


def entry(base, **settings):
    return {"name": "t", "base_path": base, "model_platform": "lookup_table"} | settings


def test_a_sharded_table_answers_in_order_from_one_version(tmp_path):
    base = write_table(tmp_path / "t/1", 1)
    with InProcess(tmp_path, entry(base, shards=3)) as server:
        server.wait_for("t", 1)
        with Traffic(server, "t", table=True) as traffic:
            write_table(base / "2", 2)
            while 2 not in traffic.versions:
                reply = server.predict("t", [*range(99, -1, -1), 500])
                values = [row["values"] - reply.version for row in reply.json()["predictions"]]
                assert values == [*range(99, -1, -1), -reply.version]
            server.start_watcher(entry(base, shards=2))
            until(lambda: len(server.apps) == 4 and len(server.version("t", 2)["shards"]) == 2)
            traffic.sees(2)
        (hidden, *_) = (name for name in server.watcher._controller.entries if name != "t")
        assert server.predict(hidden.replace("/", "%2F"), [1]).status == 404
        assert [each["name"] for each in server.admin()["models"]] == ["t"]
        assert "shard 2: AVAILABLE" in server.command("status").stdout


def test_a_node_downloads_no_file_twice(tmp_path, monkeypatch):
    with stores.s3_server() as port:
        relay = stores.Relay(port)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        monkeypatch.setattr("serving.sources.contents._MAX_REMOTE_BYTES", 0)  # As for a large one.
        open_store("s3://tables")[0].mkdir("tables")
        publish(first := save(tmp_path / "a", {1: 1, 2: 2}), "s3://tables/t")
        with InProcess(tmp_path, entry("s3://tables/t")) as server:
            server.wait_for("t", 1)
            publish(save(tmp_path / "b", {1: 7}), "s3://tables/t", "--delta")
            relay.requests.clear()
            server.wait_for("t", 2)
            assert [
                row["values"][0] for row in server.predict("t", [1, 2]).json()["predictions"]
            ] == [7, 0]
            publish(first, "s3://tables/t")
            server.wait_for("t", 3)
            assert server.predict("t", [2]).json()["predictions"][0]["found"]
            assert not [
                each for each in relay.requests if each.startswith(b"GET") and b"table.npz " in each
            ]
        relay.close()


def test_tables_are_read_side_by_side_while_the_collector_runs(tmp_path):
    path = write_table(tmp_path / "1", 1) / "1/table.npz"

    def read(depth):
        return read(depth - 1) if depth else Archive(path).describe("keys")[0]

    usual = gc.get_threshold()
    gc.callbacks.append(switch_threads := lambda *_: time.sleep(0))
    gc.set_threshold(5, 1000, 1000)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(read, range(40))) == {(100,)}
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(switch_threads)
