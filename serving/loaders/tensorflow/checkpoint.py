"""Reads variables.index, to learn which data shards a checkpoint needs and how long they are."""

from collections.abc import Iterator

from serving.errors import ServingError, unusable
from serving.protocol import protos
from serving.protocol.wire import read_varint

# The index is a LevelDB table: blocks of entries, a block that lists those, and a 48-byte footer.
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


def _entries(table: bytes, handle: bytes) -> Iterator[bytes]:
    """The values in the block that `handle` points to."""
    start, at = read_varint(handle, 0)
    block = table[start : start + read_varint(handle, at)[0]]
    end, at = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little"), 0
    while at < end:
        _, at = read_varint(block, at)
        key_size, at = read_varint(block, at)
        size, at = read_varint(block, at)
        at += key_size + size
        yield block[at - size : at]


def shard_sizes(index: bytes) -> dict[str, int]:
    """The least size of each data file."""
    damaged = unusable("variables/variables.index is cut short or damaged.")
    if not index.endswith(_MAGIC):
        raise damaged
    try:
        footer = index[-48:]
        _, at = read_varint(footer, read_varint(footer, 0)[1])
        blocks = _entries(index, footer[at:])
        header, *values = [value for block in blocks for value in _entries(index, block)]
        count = protos.parse(protos.BundleHeader, header).num_shards
        sizes: dict[int, int] = {}
        for value in values:
            entry = protos.parse(protos.BundleEntry, value)
            sizes[entry.shard_id] = max(sizes.get(entry.shard_id, 0), entry.offset + entry.size)
    except (ServingError, ValueError) as error:
        raise damaged from error
    return {f"variables/variables.data-{i:05}-of-{count:05}": size for i, size in sizes.items()}
