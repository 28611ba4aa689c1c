import queue

import pytest

from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.lifecycle.state import Desired
from serving.loaders.base import LoadOptions
from serving.watcher.pollers import Poller
from tests.support.models import write_table


def test_among_many_models_files_are_read_afresh_after_an_outage(tmp_path):
    base, told = write_table(tmp_path / "m/1", 1), queue.Queue()
    model = ModelConfig(name="m", base_path=str(base), model_platform="lookup_table")
    config = ServerConfig(models=(), file_system_poll_wait_seconds=0.01)
    poller = Poller(
        Desired(model, LoadOptions(), config), frozenset({1}), lambda _, seen, __: told.put(seen)
    )
    poller.recheck_every = 2**64
    before = told.get(timeout=20)
    base.rename(tmp_path / "away")
    while not told.get(timeout=20).problem:
        pass
    (tmp_path / "away/1/table.npz").write_bytes(b"other")
    (tmp_path / "away").rename(base)
    assert told.get(timeout=20).found[1].fingerprint != before.found[1].fingerprint
    poller.stop()


@pytest.mark.parametrize(
    ("flag", "models", "period"), [(None, 3, 1), (None, 1000, 5), (2, 1000, 2)]
)
def test_many_models_are_polled_less_often_unless_the_flag_says(tmp_path, flag, models, period):
    model = ModelConfig(name="m", base_path=str(tmp_path))
    config = ServerConfig(models=(), file_system_poll_wait_seconds=flag)
    poller = Poller(Desired(model, LoadOptions(), config), frozenset(), lambda *_: None)
    poller.stop()
    poller.pace(models)
    assert poller.period == period
