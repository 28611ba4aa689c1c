"""Decodes a message's small JSON calls in a row, and then runs them in a row.

A run empties the CPU's caches, so any other work takes twice as long when done between runs.
"""

from collections import deque
from contextlib import suppress
from time import perf_counter

from serving.engine.requests import Codec, Request
from serving.loaders.base import Servable
from serving.protocol.messages import LARGE_BODY, Call, Method
from serving.protocol.signature import Tensors

_REST_PREDICT = int(Method.REST_PREDICT)
# A longer run gains little, and would be a waste if its call were given back.
_QUICK_SECONDS = 0.0001
Outcome = list[Tensors] | Exception
# By a call's index: its request, and if it has run, the outcome and the seconds that it took.
Ahead = dict[int, tuple[Request, Outcome | None, float]]


def work_ahead(todo: deque[Call], codec: Codec, servable: Servable, arrived: float) -> Ahead:
    """Leaves every call in `todo`, so one that has run may be given back and run again.

    Stops at the first call that is malformed, slow or late, which is then dealt with in its turn.
    """
    ahead: Ahead = {}
    with suppress(Exception):
        for call in tuple(todo):
            # These can neither take long to decode nor expand.
            if call.method == _REST_PREDICT and len(call.body) <= LARGE_BODY:
                request = codec.decode(_REST_PREDICT, call.body)
                signature = servable.signatures[request.runs[0][0]]
                if not (signature.writes_state or signature.open_ended):
                    ahead[call.index] = request, None, 0.0
    if servable.fresh_outputs:
        with suppress(IndexError):  # Another thread has taken the calls back.
            _run(todo, ahead, servable, arrived)
    return ahead


def _run(todo: deque[Call], ahead: Ahead, servable: Servable, arrived: float) -> None:
    now = perf_counter()
    while todo[0].index in ahead:
        call, put_back = todo.popleft(), todo.appendleft
        try:
            (request, outcome, _), started = ahead[call.index], now
            if outcome is not None or now - arrived > call.seconds_left:
                return
            try:
                outcome = [servable.run(*request.runs[0])]
            except Exception as error:
                outcome = error
            now = perf_counter()
            ahead[call.index] = request, outcome, now - started
            if now - started > _QUICK_SECONDS:
                return
            put_back = todo.append
        finally:
            put_back(call)
