"""Writes sampled PredictionLogs as TFRecord files, off the request path."""

import asyncio
import time
import uuid
from urllib.parse import quote

from serving.errors import describe
from serving.protocol import tfrecord
from serving.protocol.tfs.prediction_log import MAX_RECORDS
from serving.storage import write_atomically

FLUSH_SECONDS = 5.0
_MAX_HELD_BYTES = 256 << 20


class RequestLog:
    def __init__(self) -> None:
        self._held: dict[tuple[str, str], list[bytes]] = {}
        self._bytes = 0
        self.dropped = 0

    def add(self, prefix: str, model: str, record: bytes) -> None:
        if self._bytes + len(record) > _MAX_HELD_BYTES:
            self.dropped += 1
            return
        self._bytes += len(record)
        self._held.setdefault((prefix, model), []).append(record)

    async def flush(self) -> list[str]:
        """Each file is whole, and short enough to be a warmup file. Returns what went wrong."""
        held, self._held, problems = self._held, {}, []
        for (prefix, model), records in held.items():
            for start in range(0, len(records), MAX_RECORDS):
                part = records[start : start + MAX_RECORDS]
                when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
                url = (
                    f"{prefix}-{quote(model, safe='')[:100]}-{when}-{uuid.uuid4().hex[:8]}.tfrecord"
                )
                try:
                    await asyncio.to_thread(_write, url, part)
                except Exception as error:  # Each store has its own.
                    self.dropped += len(part)
                    problems.append(f"{model}: cannot write the request log: {describe(error)}")
                self._bytes -= sum(map(len, part))
        return problems


def _write(url: str, records: list[bytes]) -> None:
    write_atomically(url, b"".join(map(tfrecord.encode, records)))
