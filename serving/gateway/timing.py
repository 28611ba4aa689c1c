"""Where a call's time went, for its caller and for a trace."""

from serving.core.calls import Reply

ASK_HEADER, HEADER = b"x-server-timing", b"server-timing"


def stages(reply: Reply, total: float) -> dict[str, float]:
    """In seconds, and in order. `transport` is the rest, such as the hops to the replica."""
    known = {"queue": reply.queue_seconds} | (reply.extra.times if reply.extra else {})
    return known | {"transport": max(total - sum(known.values()), 0.0)}


def header(reply: Reply, total: float) -> bytes:
    parts = [
        f"{name};dur={s * 1e3:.3f}" for name, s in (stages(reply, total) | {"total": total}).items()
    ]
    return ", ".join(
        [*parts, f'rows;desc="{reply.batch_rows}"'][: len(parts) + bool(reply.batch_rows)]
    ).encode()
