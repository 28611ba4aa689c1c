"""Whether a version's queue has room for one more call."""

from serving.config.settings import Listener
from serving.errors import Code, ServingError
from serving.gateway.scheduler import Scheduler


def refusal(scheduler: Scheduler, size: int, listener: Listener) -> ServingError | None:
    """For a call of `size` bytes. An empty queue takes any call."""
    waiting, batching = len(scheduler.queue), scheduler.batching
    if scheduler.bytes and scheduler.bytes + size > listener.max_queued_bytes:
        limit = "--max_queued_bytes"
    elif waiting >= listener.max_queued_requests:
        limit = "--max_queued_requests"
    elif (
        batching
        and waiting * scheduler.rows_per_call >= batching.max_queued_batches * batching.run_rows
    ):
        limit = "max_enqueued_batches"
    else:
        return None
    return ServingError(Code.UNAVAILABLE, f"The model's queue is full ({limit}). Try again later.")
