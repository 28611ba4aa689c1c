"""The gRPC port's connections, on nghttp2."""

import asyncio
import math
import random
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

import ngh2

from serving.errors import Code, ServingError
from serving.gateway.net import clients
from serving.gateway.net.exchange import ADMIT, ANSWER, DATA, END, FAIL, RECEIVED, Exchange

Fields = Sequence[tuple[bytes, bytes]]
_WINDOW_BYTES = 8 << 20
# How long a client gets to confirm a GOAWAY, and then to close its end.
_LINGER_SECONDS = 1.0
# A client resets a stream at each missed deadline. By default nghttp2 would take a thousand of
# those for an attack, and end the other calls on the connection.
_LIMITS = ngh2.Configuration(
    stream_reset_rate_limit=(100_000, 100_000), glitch_rate_limit=(100_000, 100_000)
)
_NOT_HTTP2 = (
    b"HTTP/1.1 415 Unsupported Media Type\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This is the gRPC port. REST is on --rest_api_port.\n"
)


class Stream(Exchange):
    id: int = 0
    active_at: float = 0.0
    begun: bool = False  # The reply's headers have been sent.
    arrived: asyncio.Event | None = None  # For an app that reads the body as it comes.
    patient: bool = False  # Its client may be silent for as long as it likes.


class App(Protocol):
    limit: int  # Of one message's size.

    def admit(self, stream: Stream) -> None:
        """May refuse a call by its headers, before its body is read."""

    def handle(self, stream: Stream, body: bytes) -> None: ...

    def refuse(self, stream: Stream, error: Exception) -> None: ...


class Connection(clients.Connection):
    def __init__(self, owner: clients.Clients, app: App) -> None:
        super().__init__(owner)
        channel = owner.listener.channel
        self._app, self._channel = app, channel
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, Stream] = {}  # Until they are answered.
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _LIMITS)
        self._h2.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: channel.get("max_concurrent_streams", 1024),
                ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
                ngh2.Setting.MAX_HEADER_LIST_SIZE: _LIMITS.max_inbound_header_list_size,
            }
        )
        self._h2.set_local_window_size(_WINDOW_BYTES)
        self._greeted = self._flushing = self._done = False
        self._heard_at, self._pinged_at, self._leaving_at = self.active_at, 0.0, math.inf
        # Uneven, so that clients which connected together do not all return together.
        age = self._seconds("max_connection_age_ms") * random.uniform(0.9, 1.1)
        self._old_at = self.active_at + age

    def _seconds(self, argument: str, default: float = math.inf) -> float:
        return self._channel.get(argument, default * 1e3) / 1e3

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._end()

    def pause_writing(self) -> None:
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        if not self.half_closed:
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._heard_at = monotonic()
        if self._done:
            return
        if not self._greeted and not b"PRI".startswith(data[:3]):
            self.transport.write(_NOT_HTTP2)
            return self._end()
        self._greeted = True
        try:
            self._h2.receive_data(data)
        except (ngh2.NGH2Error, ValueError):
            return self._end()
        self._flush()

    def _flush(self) -> None:
        """Act on what nghttp2 has read, and write what it has to say, until neither is left."""
        self._flushing = True
        while not self._done:
            if (data := self._h2.data_to_send()) and not self.transport.is_closing():
                self.transport.write(data)
            if not (events := self._h2.events()):
                break
            for event in events:
                self._on_event(event)
        self._flushing = False
        if self.count_unsent():
            self.clients.note_unsent(self)

    def count_unsent(self) -> int:
        return super().count_unsent() + self._h2.queued_body_size()

    def is_busy(self) -> bool:
        return any(
            each.patient or (each.state is RECEIVED and not each.arrived)
            for each in self._streams.values()
        )

    def probe(self) -> None:
        self._h2.ping()
        self._flush()

    def _on_event(self, event: Any) -> None:
        kind = type(event)
        if kind is ngh2.RequestReceived:
            self._on_head(event.stream_id, dict(event.headers))
            if event.end_stream:
                self._on_data(event.stream_id, b"", True)
        elif kind is ngh2.DataReceived:
            self._on_data(event.stream_id, event.data, event.end_stream)
        elif kind is ngh2.StreamClosed:
            if stream := self._streams.get(event.stream_id):
                self._drop(stream, FAIL)
        elif kind is ngh2.TrailersReceived:
            self._on_data(event.stream_id, b"", True)
        elif kind is ngh2.ConnectionClosed:
            self._end()

    def _on_head(self, stream_id: int, headers: dict[bytes, bytes]) -> None:
        self.active_at = now = self._heard_at
        stream = Stream(self, b"POST", headers.get(b":path", b""), headers, now)
        stream.id, stream.active_at, self._streams[stream_id] = stream_id, now, stream
        try:
            self._app.admit(stream)
            stream.move(ADMIT)
        except Exception as error:
            self._fail(stream, error)

    def _on_data(self, stream_id: int, data: bytes, ended: bool) -> None:
        stream = self._streams.get(stream_id)
        if not (stream and stream.move(END if ended else DATA)):
            return
        try:
            if ended and stream.authorized and not (stream.size or stream.arrived):
                return self._app.handle(stream, data)
            stream.active_at = self._heard_at
            stream.receive(data, self._app.limit, 5)  # A message's frame does not count.
            if stream.arrived:
                stream.arrived.set()
            elif ended:
                self._app.handle(stream, stream.take_body())
        except Exception as error:
            self._fail(stream, error)

    def _fail(self, stream: Stream, error: Exception) -> None:
        stream.move(FAIL)
        self._app.refuse(stream, error)

    def _drop(self, stream: Stream, event: str) -> None:
        del self._streams[stream.id]
        stream.move(event)
        if stream.size:
            stream.take_body()
        if work := stream.work:
            stream.work = None
            work.cancel()

    def send(
        self, stream: Stream, headers: Fields, data: bytes, trailers: Fields = (), rest: bytes = b""
    ) -> None:
        """Trailers end the reply. Headers go with its first part. `rest` follows `data`."""
        if stream.id not in self._streams:
            return  # The client left.
        h2, begun, stream.begun = self._h2, stream.begun, True
        if trailers:
            self._drop(stream, ANSWER)
            self.active_at = monotonic()
        try:
            if not (begun or data):
                h2.send_response(stream.id, [*headers, *trailers], end_stream=True)
            else:
                if not begun:
                    h2.send_response(stream.id, headers)
                h2.send_data(stream.id, data)
                if rest:
                    h2.send_data(stream.id, rest)
                if trailers:
                    h2.send_trailers(stream.id, trailers)
        except ngh2.NGH2Error:
            return  # It has just left: an event that says so is next.
        if self._flushing:
            return
        if self._streams:
            self._flushing = True
            self._loop.call_soon(self._flush)  # Replies that came together leave together.
        else:
            self._flush()

    def is_behind(self, stream: Stream) -> bool:
        return bool(self._h2.queued_body_size(stream.id) or self.transport.get_write_buffer_size())

    def _end(self) -> None:
        """The socket stays open a little: closing it under unread data would lose a last reply."""
        self._done = True
        for stream in list(self._streams.values()):
            self._drop(stream, FAIL)
        if not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()

    def expire(self, now: float) -> None:
        stall, unsent = self.clients.listener.read_timeout_seconds, self.unsent
        quiet, silent = now - self.active_at, now - self._heard_at
        overdue = now > self._old_at + self._seconds("max_connection_age_grace_ms")
        if overdue or (quiet > stall and (unsent or not self._greeted)):
            self.transport.abort()
        elif not self._done:
            for stream in list(self._streams.values()):
                slow = not stream.arrived and self.clients.is_overdue(stream.started, now)
                stalled = not stream.patient and now - stream.active_at > stall
                if stream.state is not RECEIVED and (slow or stalled):
                    error = ServingError(Code.DEADLINE_EXCEEDED, "The request arrived too slowly.")
                    self._fail(stream, error)
            self._go_away_if_due(now, 0 if self._streams or unsent else quiet)
        elif not unsent and (min(quiet, silent) > _LINGER_SECONDS or quiet > stall):
            self.transport.abort()

    def _go_away_if_due(self, now: float, idle: float) -> None:
        most_idle = self._seconds(
            "max_connection_idle_ms", self.clients.listener.idle_timeout_seconds
        )
        due = self.clients.closing or self.unwanted or now > self._old_at or idle > most_idle
        if due and self._leaving_at == math.inf:
            self._leaving_at = now
            self._h2.send_shutdown_notice()  # Calls that are on their way still count.
        elif 0 < self._leaving_at < now - _LINGER_SECONDS:
            self._leaving_at = 0
            self._h2.send_goaway()
        else:
            self._keep_alive(now)
        self._flush()

    def _keep_alive(self, now: float) -> None:
        if self._pinged_at > self._heard_at:
            if now - self._pinged_at > self._seconds("keepalive_timeout_ms", 20):
                self.transport.abort()
        elif now - self._heard_at > self._seconds("keepalive_time_ms", 7200):
            self._pinged_at = now
            self._h2.ping()
