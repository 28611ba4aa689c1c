from types import SimpleNamespace

from serving.core.calls import Call, Options, Reply, Turn
from serving.gateway.scheduler import Pending, Scheduler


def queued(*calls):
    scheduler = Scheduler()
    for each in reversed(calls):
        scheduler.put_back(each)
    return scheduler


def pending(size=1, deadline=9, turn=None, **fields):
    call = Call("", memoryview(bytes(size)), turn and Options(turn=turn))
    return Pending(call, deadline, print, **fields)


def sizes(scheduler, most=99):
    return [len(message) for message in iter(lambda: scheduler.take(most, now=1), {})]


def test_a_message_is_bounded_by_count_and_by_bytes():
    assert sizes(queued(*[pending() for _ in range(5)]), most=2) == [2, 2, 1]
    assert sizes(queued(*[pending(200_000) for _ in range(3)])) == [2, 1]


def test_a_suspect_of_a_crash_travels_alone():
    assert sizes(queued(pending(), pending(), pending(turn=Turn.WANTED), pending())) == [2, 1, 1]


def test_late_calls_and_those_of_a_client_that_does_not_read_are_not_sent():
    client = SimpleNamespace(congested=True)
    scheduler = queued(late := pending(deadline=0), pending(client=client), pending())
    assert (sizes(scheduler), scheduler.expired) == ([1], [late])
    client.congested = False
    scheduler.sweep(now=1)
    assert (sizes(scheduler), scheduler.bytes) == ([1], 0)


def test_messages_grow_with_quick_calls_and_shrink_after_a_slow_one():
    scheduler = Scheduler()
    assert scheduler.message_size(1) == 1
    scheduler.learn([Reply(work_seconds=0.001)], 1)
    assert scheduler.message_size(1) == 19
    scheduler.learn([Reply(work_seconds=1)], 1)
    assert (scheduler.message_size(2), scheduler.message_size(4) > 10) == (1, True)
