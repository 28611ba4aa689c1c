"""Every codec, by name."""

from serving.protocol.codec import Codec
from serving.protocol.tfs import codecs as tfs

CODECS: dict[str, type[Codec]] = {each.name: each for each in tfs.ALL}
