"""Every codec, by name."""

from serving.protocol.codec import Codec
from serving.protocol.open_inference.grpc_infer import GrpcInfer, GrpcStreamInfer
from serving.protocol.open_inference.rest_infer import RestInfer, RestStreamInfer
from serving.protocol.tfs import codecs as tfs

_ALL: tuple[type[Codec], ...] = *tfs.ALL, GrpcInfer, GrpcStreamInfer, RestInfer, RestStreamInfer
CODECS = {each.name: each for each in _ALL}
