import asyncio
import errno
import os
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from azure.storage.blob import BlobServiceClient

from serving import storage
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.core.record import Record
from serving.errors import ServingError
from serving.gateway.request_log import RequestLog
from serving.lifecycle.state import Desired, Model, Observed
from serving.loaders.base import LoadOptions
from serving.protocol import tfrecord
from serving.sources import arrival, records
from serving.sources.base import FsspecSource, LocalSource
from serving.sources.cache import staged
from serving.sources.publish import check_export, publish
from serving.sources.scan import Scanner, version_folders
from serving.storage import open_store
from tests.support import stores
from tests.support.server import REPOSITORY, until


@pytest.fixture(scope="module")
def relay():
    with stores.s3_server() as port, pytest.MonkeyPatch.context() as patch:
        relay = stores.Relay(port)
        patch.setenv("S3_ENDPOINT", f"127.0.0.1:{relay.port}")
        patch.setenv("S3_USE_HTTPS", "0")
        patch.delenv("AWS_ENDPOINT_URL", raising=False)
        open_store("s3://models")[0].mkdir("models")
        yield relay
        relay.close()


@pytest.fixture(scope="module")
def s3(relay):
    return "s3://models"


@pytest.fixture(scope="module")
def gcs():
    with stores.gcs_server() as port, pytest.MonkeyPatch.context() as patch:
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}
        for protocol in ("gs", "gcs"):
            patch.setitem(fsspec.config.conf, protocol, options)
        yield "gs://models"


@pytest.fixture(scope="module")
def azure():
    with stores.azure_server() as connection, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        open_store("az://models")[0].mkdir("models")
        yield "az://models"


@pytest.fixture
def local(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=["local", "s3", "gcs", "azure"])
def base(request):
    return f"{request.getfixturevalue(request.param)}/{uuid.uuid4().hex}"


def upload(export, base, version=None, progress=int):
    return publish(
        export, check_export(export, "tensorflow", LoadOptions()), base, version, progress
    )


def scanner(base):
    return Scanner(base, "tensorflow", LoadOptions())


def spec_of(base, version):
    desired = Desired(ModelConfig(name="m", base_path=base), LoadOptions(), ServerConfig(models=()))
    return Model(desired, Observed(listing=scanner(base).scan(0, [version]))).spec(version)


def stage(base, version, cache, limit=1 << 30):
    return staged(spec_of(base, version), cache, limit)


def test_version_names():
    names = [
        "0010",
        "+5",
        "-3",
        "0",
        "1e3",
        "1_0",
        "tmp-1",
        "007",
        "7",
        "٣",
        str(2**63),
        "3_$folder$",
    ]
    assert version_folders(names) == {10: "0010", 5: "+5", -3: "-3", 0: "0", 7: "7"}


def test_publish_list_and_stage(base, exports, tmp_path):
    export, watching = exports.path("vocabulary"), scanner(base)
    assert "xport a model to" in watching.scan(0, []).problem
    whole = []
    assert (
        upload(
            export,
            base,
            progress=lambda _: whole.append(
                [f for f in scanner(base).scan(0, [1]).found.values() if not f.problem]
            ),
        )
        == 1
    )
    assert whole
    assert not any(whole)
    assert upload(export, base) == 2
    listing = watching.scan(1, [2])
    assert (listing.folders, listing.problem, listing.found[2].problem) == (
        {1: "1", 2: "2"},
        "",
        "",
    )
    assert watching.scan(2, [2]).found == listing.found
    with stage(base, 2, tmp_path / "cache") as path:
        assert (path / "assets/words.txt").read_text() == "a\nb\nc\n"
    with pytest.raises(ServingError, match="version 2 already"):
        upload(export, base, 2)


def test_a_changed_file_changes_the_fingerprint(base, exports):
    upload(exports.path("vocabulary"), base)
    watching = scanner(base)
    before = watching.scan(0, [1]).found[1]
    storage.write_atomically(f"{base}/1/assets/words.txt", b"x\ny\nz\n")
    assert watching.scan(1, [1]).found[1].changing
    after = watching.scan(2, [1]).found[1]
    assert not after.changing
    assert after.fingerprint != before.fingerprint


@pytest.mark.parametrize(
    "kind", ["local", "s3", "azure"]
)  # The GCS emulator ignores preconditions.
def test_publishers_that_race_get_a_number_each(kind, request, exports):
    base = f"{request.getfixturevalue(kind)}/race"
    paths = [exports.path("affine", offset) for offset in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        numbers = list(pool.map(lambda path: upload(path, base), paths))
    assert len(set(numbers)) == 4
    data = "variables/variables.data-00000-of-00001"
    for number, path in zip(numbers, paths, strict=True):
        assert storage.read_small_file(f"{base}/{number}/{data}") == (path / data).read_bytes()


def test_a_record_survives_the_store(base):
    url = records.record_url(base, "../a/b", "/m")
    assert records.read_record(url) == Record()
    records.update_record(url, Record(), [lambda record: setattr(record, "promoted", 3)])
    assert records.read_record(url).promoted == 3
    for damaged in (b"", b"{}", b'{"format": 1, "promo'):
        storage.write_atomically(url, damaged)
        with pytest.raises(ServingError, match="is damaged"):
            records.read_record(url)
    storage.write_atomically(url, b'{"format": 3, "new": 1}')
    with pytest.raises(ServingError, match="format 3: upgrade"):
        records.read_record(url)


@pytest.mark.parametrize("base", ["local", "s3", "azure"], indirect=True)
def test_writers_that_race_lose_no_edit(base):
    url = records.record_url(base, "m", "/m")

    def write(number):
        records.update_record(url, Record(), [lambda record: record.note(0, str(number))])

    list(ThreadPoolExecutor(4).map(write, range(8)))
    record = records.read_record(url)
    assert (record.revision, sorted(int(each.what) for each in record.history)) == (8, [*range(8)])


def test_a_lock_that_a_dead_writer_left_is_broken(s3, monkeypatch):
    monkeypatch.setattr(records, "ABANDONED_LOCK_SECONDS", 0.2)
    url = records.record_url(s3, "dead", "/m")
    storage.write_atomically(f"{url}.lock", b"other")
    assert records.update_record(url, Record(), []).revision == 1


@pytest.mark.parametrize("number", [1, 2])
def test_a_state_file_of_each_format_opens_whole(number):
    record = records.read_record(str(REPOSITORY / f"tests/fixtures/state-format-{number}.json"))
    assert (record.revision, record.promoted_fingerprint) == [(0, None), (7, "f2")][number - 1]
    assert (record.promoted, record.previous, record.labels["stable"].version) == (2, 1, 1)
    assert (record.rejected[3].evidence[0].candidate.errors, record.rejected[4].fingerprint) == (
        12,
        None,
    )
    assert (record.trial.evidence[1].outputs["serving_default/y"].largest, record.split.shares) == (
        0.5,
        {"1": 20, "2": 80},
    )
    assert record.history[0].what == "version 2 was promoted"


def test_markers_and_more_than_a_page_of_keys(s3, exports):
    upload(exports.path("affine", 1), f"{s3}/paged", 5000)
    store, root = open_store(f"{s3}/paged")
    store.pipe(
        {f"{root}/{n}/x": b"" for n in range(1005)} | {f"{root}/5000/variables_$folder$": b""}
    )
    store.call_s3("put_object", Bucket="models", Key="paged/5000/assets/")
    listing = scanner(f"{s3}/paged").scan(0, [5000])
    assert (len(listing.folders), listing.found[5000].problem) == (1006, "")


@pytest.mark.parametrize("fault", ["forbidden", "down"])
def test_a_failed_listing_is_not_an_empty_one(s3, relay, exports, fault, monkeypatch):
    watching = scanner(f"{s3}/{fault}")
    upload(exports.path("affine", 1), f"{s3}/{fault}")
    before = watching.scan(0, [1])
    monkeypatch.setattr(relay, fault, True)
    after = watching.scan(1, [1])
    assert "Cannot list" in after.problem
    assert (after.folders, after.found) == (before.folders, before.found)


def test_an_outage_during_a_download_leaves_nothing_behind(s3, relay, exports, tmp_path):
    upload(exports.path("affine", 1), f"{s3}/cut")
    attempt = stage(f"{s3}/cut", 1, tmp_path / "cache")
    relay.cut_on = b"variables.data"
    try:
        with pytest.raises(Exception, match=r"(?i)connect"), attempt:
            pass
    finally:
        relay.cut_on, relay.down = None, False
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]
    with stage(f"{s3}/cut", 1, tmp_path / "cache") as path:
        assert check_export(path, "tensorflow", LoadOptions())


def test_a_large_download_resumes_where_it_broke(s3, relay, tmp_path, monkeypatch):
    store, root = open_store(f"{s3}/resumed")
    store.pipe_file(f"{root}/1/weights", data := os.urandom(4 << 20))
    monkeypatch.setattr(store, "default_block_size", 1 << 20)  # What s3fs counts as large.
    relay.snap_after = 3 << 20
    FsspecSource(f"{s3}/resumed").download("1", "weights", tmp_path / "weights")
    assert (relay.snap_after, (tmp_path / "weights").read_bytes() == data) == (None, True)


def test_the_cache_downloads_once_and_evicts_only_what_is_unused(s3, relay, exports, tmp_path):
    base, cache = f"{s3}/cached", tmp_path / "cache"
    for _ in range(3):
        upload(exports.path("affine", 1), base)
    again = stage(base, 1, cache, 0)
    with stage(base, 1, cache, 0) as kept:
        relay.requests.clear()
        with again as same:
            assert (same, relay.requests) == (kept, [])
        with stage(base, 2, cache, 0) as unused:
            assert unused.exists()
        with stage(base, 3, cache, 0):
            assert (kept.exists(), unused.exists()) == (True, False)
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_remote_name_cannot_leave_the_cache(s3, exports, monkeypatch, tmp_path):
    upload(exports.path("affine", 1), f"{s3}/outside")
    files = FsspecSource(f"{s3}/outside").files("1")
    monkeypatch.setattr(
        FsspecSource, "files", lambda *_: files | {"../../a": files["saved_model.pb"]}
    )
    with (
        pytest.raises(ServingError, match="outside its version"),
        stage(f"{s3}/outside", 1, tmp_path / "c"),
    ):
        pass


def test_a_path_that_this_node_cannot_see(exports, tmp_path):
    attempt = stage(str(exports.publish(tmp_path / "1", "affine", 1)), 1, tmp_path)
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(ServingError, match="a mount that every node has"), attempt:
        pass


def test_unused_versions_make_room_on_a_full_disk(s3, exports, tmp_path, monkeypatch):
    base, download = f"{s3}/full", FsspecSource.download
    for _ in range(2):
        upload(exports.path("affine", 1), base)
    with stage(base, 1, tmp_path / "cache") as unused:
        pass

    def on_a_small_disk(*arguments):
        if unused.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        download(*arguments)

    monkeypatch.setattr(FsspecSource, "download", on_a_small_disk)
    with stage(base, 2, tmp_path / "cache") as path:
        assert check_export(path, "tensorflow", LoadOptions())


def test_only_a_real_change_to_a_used_file_makes_a_new_spec(base, exports, tmp_path):
    upload(exports.path("vocabulary"), base)
    before = spec_of(base, 1)
    for name in ("saved_model.pb", "assets/words.txt", "variables/variables.data-00000-of-00001"):
        storage.write_atomically(f"{base}/1/{name}", storage.read_small_file(f"{base}/1/{name}"))
    for name in (".DS_Store", "assets/.DS_Store", "README.md", "variables/.gitkeep"):
        storage.write_atomically(f"{base}/1/{name}", b"new")
    assert spec_of(base, 1) == before
    with staged(before, tmp_path / "cache", 0) as path:  # As a replica that restarts does.
        assert (path / "saved_model.pb").exists()
    storage.write_atomically(f"{base}/1/assets/words.txt", b"a\nb\nd\n")
    assert spec_of(base, 1) != before


def test_new_weights_with_the_old_size_and_time_are_seen(exports, tmp_path):
    watching = scanner(str(exports.publish(tmp_path / "1", "affine", 1)))
    before = watching.scan(0, [1]).found[1]
    for path in (tmp_path / "1/variables").iterdir():
        times = path.stat().st_atime_ns, path.stat().st_mtime_ns
        shutil.copyfile(exports.path("affine", 2) / "variables" / path.name, path)
        os.utime(path, ns=times)
    assert watching.scan(1, [1]).found[1].fingerprint != before.fingerprint


def unsettled(watching, later):
    return watching.scan(time.time() + later, [1]).found[1].unsettled


def test_assets_that_are_copied_in_place_must_come_to_rest(exports, tmp_path):
    shutil.copytree(exports.path("vocabulary"), tmp_path / "1")
    watching = scanner(str(tmp_path))
    assert "15 s" in unsettled(watching, 0)
    with (tmp_path / "1/assets/words.txt").open("a") as file:
        assert "words.txt is open for writing" in unsettled(watching, 10)
        assert "open for writing" in unsettled(watching, 100)
        file.write("d\n")
    assert [bool(unsettled(watching, at)) for at in (101, 115, 117)] == [True, True, False]
    (tmp_path / "1/assets/words.txt").touch()
    assert not unsettled(watching, 118)


def test_a_version_without_assets_or_that_was_renamed_need_not_wait(exports, tmp_path):
    shutil.copytree(exports.path("affine", 1), tmp_path / "plain/1")
    draft = shutil.copytree(exports.path("vocabulary"), tmp_path / "renamed/draft")
    until(lambda: time.time() > draft.stat().st_ctime + 0.02)  # The kernel's clock is coarse.
    draft.rename(tmp_path / "renamed/1")
    assert not any(unsettled(scanner(str(tmp_path / name)), 0) for name in ("plain", "renamed"))


def test_a_published_version_need_not_wait_unless_it_has_changed(base, exports):
    upload(exports.path("vocabulary"), base)
    assert not unsettled(scanner(base), 0)
    storage.write_atomically(f"{base}/1/assets/words.txt", b"a\n")
    assert unsettled(scanner(base), 0)


def test_a_manifest_of_format_1_opens(tmp_path):
    (tmp_path / "1/assets").mkdir(parents=True)
    shutil.copy(
        REPOSITORY / "tests/fixtures/manifest-format-1.json", tmp_path / "1" / arrival.MANIFEST
    )
    source, names = LocalSource(str(tmp_path)), ["saved_model.pb", "assets/words.txt"]
    for size, whole in ((6, True), (5, False)):
        for name in names:
            (tmp_path / "1" / name).write_bytes(bytes(size))
        assert arrival.came_whole(source, "1", source.files("1"), names) == whole


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(storage, "find_spec", lambda _: None)
    assert "pip install 'tenserve[gcs]'" in scanner("gs://b/m").scan(0, []).problem


def test_azure_blobs_that_only_look_like_folders(azure, exports, tmp_path):
    upload(exports.path("affine", 1), f"{azure}/odd")
    container = BlobServiceClient.from_connection_string(
        os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    ).get_container_client("models")
    container.upload_blob("odd/2", b"notes"), container.upload_blob("odd/1/assets/", b"")
    listing = scanner(f"{azure}/odd").scan(0, [1, 2])
    assert (listing.problem, listing.found[2].problem) == ("", "saved_model.pb is missing.")
    with stage(f"{azure}/odd", 1, tmp_path / "cache") as path:
        assert check_export(path, "tensorflow", LoadOptions())


def test_a_users_own_s3_settings_are_kept(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 99}})
    given = open_store(s3)[0].config_kwargs
    assert (given["read_timeout"], given["connect_timeout"]) == (99, 5)


def test_a_failed_listing_gets_fresh_gcs_credentials(gcs, monkeypatch):
    def refused(*_, **__):
        raise OSError("Anonymous caller does not have storage.objects.list access")

    before = open_store(gcs)[0]
    monkeypatch.setattr(before, "ls", refused)
    assert "Anonymous" in scanner(gcs).scan(0, []).problem
    assert open_store(gcs)[0] is not before


def test_s3_finds_credentials_that_were_missing_or_have_changed(s3, relay, tmp_path, monkeypatch):
    storage.write_atomically(f"{s3}/keys/1/table.npz", b"x")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    watching = scanner(f"{s3}/keys")
    assert "credentials" in watching.scan(0, []).problem
    for key in ("first", "second"):
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key=s"
        )
        assert not watching.scan(0, []).problem
        assert f"Credential={key}/".encode() in relay.last_request
        relay.forbidden = True
        assert watching.scan(0, []).problem
        relay.forbidden = False


def test_on_gcs_a_file_is_known_by_its_generation(gcs, monkeypatch):
    storage.write_atomically(f"{gcs}/stamps/1/a", b"x")
    listed = open_store(gcs)[0].find("models/stamps", detail=True)["models/stamps/1/a"]
    file = FsspecSource(f"{gcs}/stamps").files("1")["a"]
    assert (file.stamp, file.format_1_stamp) == (str(listed["generation"]), listed["etag"])
    assert type(open_store(gcs)[0]).__name__ == "GCSFileSystem"  # The other kind needs gRPC.


def test_a_publisher_that_loses_a_close_race_takes_the_next_number(s3, relay, exports):
    relay.conflict_on = b"PUT /models/close/1/"
    assert upload(exports.path("affine", 1), f"{s3}/close") == 2


def test_one_failed_look_into_a_whole_version_changes_nothing(exports, tmp_path, monkeypatch):
    scanner = Scanner(
        str(exports.publish(tmp_path / "1", "affine", 1)), "tensorflow", LoadOptions()
    )
    whole = scanner.scan(0, [1]).found

    def fail(*_):
        raise error

    monkeypatch.setattr(LocalSource, "files", fail)
    error = TimeoutError()
    assert scanner.scan(1, [1]).found == whole
    error = FileNotFoundError()
    assert scanner.scan(2, [1]).found[1].problem


def test_request_logs_reach_any_store(base):
    log, (store, root) = RequestLog(), open_store(base)
    log.add(f"{base}/logs/r", "m", b"record")
    assert asyncio.run(log.flush()) == []
    (path,) = store.find(f"{root}/logs")
    assert list(tfrecord.decode(store.cat(path))) == [b"record"]
