"""Seeded random graphs. Their sizes are all small, so that axes often fit by chance."""

import random
from contextlib import suppress

import numpy as np
import tensorflow as tf

v1, raw = tf.compat.v1, tf.raw_ops
INPUTS = {
    "matrix": (tf.float32, (-1, 3)),
    "vector": (tf.float32, (-1,)),
    "sequence": (tf.float32, (-1, -1, 2)),
    "image": (tf.float32, (-1, 4, 4, 2)),
    "ids": (tf.int32, (-1, 2)),
    "id": (tf.int64, (-1,)),
    "text": (tf.string, (-1,)),
    "example": (tf.string, (-1,)),
}
UNARY = """Abs Neg Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Floor Ceil Round Rint
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Lgamma Digamma
    Sigmoid Relu Relu6 LeakyRelu Elu Selu Softplus Softsign IsNan IsInf IsFinite ZerosLike OnesLike
    Softmax LogSoftmax FakeQuantWithMinMaxArgs Identity StopGradient PreventGradient Snapshot
    AsString"""
BINARY = """Add AddV2 Sub Mul Div RealDiv DivNoNan MulNoNan FloorDiv FloorMod Pow Atan2 Xlogy Xdivy
    Maximum Minimum SquaredDifference Less LessEqual Greater GreaterEqual Equal NotEqual"""
INTEGER = """AddV2 Sub Mul FloorDiv FloorMod TruncateDiv Maximum Minimum BitwiseAnd BitwiseOr
    BitwiseXor LeftShift RightShift Less LessEqual Greater GreaterEqual Equal NotEqual"""
STEPS = []


def feed(rng, rows, steps):
    """One caller's inputs. Texts and features are often empty."""
    numbers = np.random.default_rng(rng.getrandbits(32))

    def some(*choices):
        return [rng.choice(choices) for _ in range(rng.choice([0, 0, 1, 2, 3]))]

    def example():
        features = {
            "pair": {"float_list": {"value": numbers.normal(size=2)}},
            "ids": {"int64_list": {"value": some(0, 1, 2)}},
            "floats": {"float_list": {"value": some(0.5, -1, 2)}},
            "words": {"bytes_list": {"value": some(b"a", b"b")}},
        }
        features = {name: tf.train.Feature(**each) for name, each in features.items()}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    made = {
        "text": [" ".join(some("a", "b", "1")).encode() for _ in range(rows)],
        "example": [example() for _ in range(rows)],
    }
    for name, (dtype, (_, *rest)) in INPUTS.items():
        shape = (rows, *[steps if size < 0 else size for size in rest])
        if name in made:
            made[name] = np.array(made[name], object)
        elif dtype.is_floating:
            made[name] = (numbers.integers(-8, 9, shape) / 4).astype("f")  # Sums are exact.
        else:
            made[name] = numbers.integers(0, 3, shape).astype(dtype.as_numpy_dtype)
    return made


def call(name, *inputs, **attrs):
    function = getattr(raw, name)
    return function(**dict(zip(function.__signature__.parameters, inputs, strict=False)), **attrs)


class Builder:
    """Adds ops to the default graph, on operands that favour the newest tensors."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.inputs = {
            name: v1.placeholder(dtype, [None if size < 0 else size for size in shape], name)
            for name, (dtype, shape) in INPUTS.items()
        }
        self.made = self.rng.sample(list(self.inputs.values()), len(INPUTS))
        with suppress(ValueError, TypeError):  # There are too many of these to leave to chance.
            self.made.append(call(UNARY.split()[seed % len(UNARY.split())], self.floats()))

    def grow(self, steps):
        for _ in range(steps):
            with suppress(
                ValueError,
                TypeError,
                LookupError,
                AttributeError,
                ArithmeticError,
                NotImplementedError,
            ):
                made = self.one(*STEPS)(self)
                self.made += made if isinstance(made, list | tuple) else [made]

    def one(self, *choices):
        return self.rng.choice(choices)

    def pick(self, test):
        found = [each for each in self.made if test(each)]
        return found[-1 - min(int(self.rng.expovariate(0.6)), len(found) - 1)]

    def dense(self, *dtypes, rank=None):
        return self.pick(
            lambda each: (
                isinstance(each, tf.Tensor)
                and (not dtypes or each.dtype in dtypes)
                and rank in (None, each.shape.rank)
            )
        )

    def floats(self, rank=None):
        return self.dense(tf.float32, rank=rank)

    def ints(self, rank=None):
        return tf.cast(self.dense(tf.int32, tf.int64, rank=rank), tf.int32)

    def strings(self, rank=None):
        return self.dense(tf.string, rank=rank)

    def sparse(self):
        return self.pick(lambda each: isinstance(each, tf.SparseTensor))

    def ragged(self):
        return self.pick(lambda each: isinstance(each, tf.RaggedTensor))

    def weights(self, *shape):
        values = np.float32([self.rng.randrange(-4, 5) / 2 for _ in range(int(np.prod(shape)))])
        return tf.constant(values.reshape(shape))

    def variable(self, *shape, **options):
        with tf.init_scope():
            return v1.Variable(self.weights(*shape), **options)

    def small(self):
        return self.rng.randrange(1, 5)

    def other(self, like):
        """A second operand."""
        if self.rng.random() < 0.5:
            return self.dense(like.dtype) if self.one(0, 1) else like
        sizes = [self.one(1, size or self.small()) for size in like.shape]
        return tf.cast(self.weights(*sizes[self.rng.randrange(len(sizes) + 1) :]), like.dtype)

    def axis(self, tensor, extra=0):
        rank = tensor.shape.rank + extra
        return self.one(self.rng.randrange(-rank, rank), -1, rank - 1)

    def size(self):
        """A literal, or something computed from a shape."""
        tensor = self.dense()
        size = tf.shape(tensor)[self.one(0, 0, self.axis(tensor))]
        return self.one(size, size, size, size * 2, size + 1, size // 2, self.small(), 1)

    def sizes(self, tensor):
        """Its own shape, but for a change or two."""
        sizes = list(tf.unstack(tf.shape(tensor)))
        for _ in range(self.one(0, 1, 1, 2)):
            at = self.rng.randrange(len(sizes) + 1)
            match self.one("insert", "replace", "merge", "swap"):
                case "insert":
                    sizes.insert(at, self.one(1, 1, self.size()))
                case "replace":
                    sizes[at - 1] = self.one(-1, -1, self.size())
                case "merge":
                    sizes[at : at + 2] = [self.one(-1, sizes[at] * sizes[at + 1])]
                case "swap":
                    sizes[at - 1], sizes[0] = sizes[0], sizes[at - 1]
        return tf.stack(sizes)

    def subscripts(self, tensor):
        bounds = None, None, None, 0, 1, -1, 2
        choices = [
            *[slice(None)] * 4,
            slice(self.one(*bounds), self.one(*bounds), self.one(1, 1, 2, -1)),
            slice(None, self.size()),
            self.one(0, -1, 1, None, ...),
        ]
        return tuple(self.one(*choices) for _ in range(self.rng.randint(1, tensor.shape.rank)))


def steps(*functions):
    STEPS.extend(functions)


def on(pick, *functions):
    """Steps that get the builder and one operand."""
    steps(*[lambda b, function=function: function(b, pick(b)) for function in functions])


def named(names, build, weight=1):
    return [lambda b, x: build(b.one(*names.split()), b, x)] * weight


on(
    Builder.floats,
    *named(UNARY, lambda name, b, x: call(name, x), 5),
    *named(BINARY, lambda name, b, x: call(name, x, b.other(x)), 5),
    *named(
        "Sum Mean Prod Min Max EuclideanNorm",
        lambda name, b, x: call(name, x, [b.axis(x)], keep_dims=b.one(True, False)),
        3,
    ),
    *named(
        "ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp",
        lambda name, b, x: call(name, x, b.axis(x)),
        2,
    ),
    *named(
        "MatMul BatchMatMulV2",
        lambda name, b, x: call(name, x, b.one(b.floats(), b.weights(x.shape[-1] or 3, 2))),
    ),
    *named("Real Imag ComplexAbs", lambda name, b, x: call(name, tf.complex(x, b.other(x)))),
    lambda b, x: raw.BatchMatMulV3(x=x, y=b.other(x), Tout=tf.float32, adj_y=True),
    lambda b, x: tf.matmul(x, b.floats(), b.one(True, False), b.one(True, False)),
    lambda b, x: tf.tensordot(x, b.weights(x.shape[-1] or 3, 2), [[b.axis(x)], [0]]),
    lambda b, x: tf.einsum(
        b.one("ab,bc->ac", "ab,ac->abc", "ab,cb->ac", "...a,...a->...", "abc,adc->abd", "ab,ab->b"),
        x,
        b.other(x),
    ),
    lambda b, x: tf.nn.bias_add(x, b.one(b.floats(1), b.weights(x.shape[-1] or 3))),
    lambda b, x: tf.add_n([x, b.other(x)]),
    lambda b, x: tf.clip_by_value(x, -1.0, 1.0),
    lambda b, x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=b.other(x)),
    lambda b, x: raw.Bucketize(input=x, boundaries=[0.0, 1.0]),
    lambda b, x: raw.FakeQuantWithMinMaxVars(inputs=x, min=-1.0, max=b.one(1.0, tf.reduce_max(x))),
    lambda b, x: tf.debugging.check_numerics(x, ""),
    lambda b, x: tf.where(x > 0, x, b.other(x)),
    lambda b, x: v1.where(b.floats() > 0, x, -x),
    lambda b, x: list(tf.math.top_k(x, b.one(1, 2, b.size()))),
    lambda b, x: tf.linalg.band_part(x, 0, -1),
    lambda b, x: tf.cast(x, b.one(tf.int32, tf.bool)),
    lambda b, x: x * tf.cast(b.size(), tf.float32),
    lambda b, x: x * b.one(b.variable(x.shape[-1] or 1), b.variable(2, use_resource=False)),
    lambda b, x: tf.reverse_sequence(x, b.ints(1), *b.one((1, 0), (0, 1))),
    lambda b, x: tf.logical_or(tf.logical_not(x > 0), tf.logical_and(x > 1, b.other(x) > 1)),
    lambda b, x: b.one(tf.reduce_all, tf.reduce_any)(x > -2, b.axis(x)),
    lambda b, x: tf.boolean_mask(x, b.floats(1) > 0),
)
on(
    Builder.dense,
    *[lambda b, x: tf.reshape(x, b.sizes(x))] * 4,
    *[lambda b, x: x[b.subscripts(x)]] * 3,
    *[lambda b, x: tf.transpose(x, b.rng.sample(range(x.shape.rank), x.shape.rank))] * 2,
    lambda b, x: tf.reshape(x, b.one([-1], [-1, 1], [-1, b.small()], [b.small(), -1])),
    lambda b, x: tf.expand_dims(x, b.axis(x, 1)),
    lambda b, x: tf.squeeze(x, b.one(None, [b.axis(x)])),
    lambda b, x: tf.reverse(x, [b.axis(x)]),
    lambda b, x: tf.tile(x, [b.one(1, 1, 1, b.size()) for _ in x.shape]),
    lambda b, x: tf.broadcast_to(b.one(x, b.other(x)), b.sizes(x)),
    lambda b, x: tf.fill(b.sizes(x), 1.5),
    lambda b, x: tf.stack([x, b.other(x)], b.axis(x, 1)),
    lambda b, x: tf.concat([x, b.other(x)], b.axis(x)),
    lambda b, x: tf.unstack(x, b.small(), b.axis(x)),
    lambda b, x: tf.split(x, b.one(2, [1, -1]), b.axis(x)),
    lambda b, x: tf.slice(
        x, [b.one(0, 0, 0, 1) for _ in x.shape], [b.one(-1, -1, 1, b.size()) for _ in x.shape]
    ),
    lambda b, x: tf.pad(
        x,
        [[0, b.one(0, 0, 1, b.size())] for _ in x.shape],
        **b.one({}, {"constant_values": 1}, {"mode": "SYMMETRIC"}),
    ),
    lambda b, x: tf.ensure_shape(x, [b.one(None, None, size or 3) for size in x.shape]),
    lambda b, x: v1.placeholder_with_default(x, x.shape),
    lambda b, x: tf.identity_n([x, b.dense()]),
    lambda b, x: tf.gather(x, b.one(b.ints(), [1, 0]), axis=b.axis(x), batch_dims=b.one(0, 0, 1)),
    lambda b, x: raw.Gather(params=x, indices=tf.range(b.size())),
    lambda b, x: tf.gather_nd(x, b.one(b.ints(), tf.stack([tf.range(b.size()), b.ints(1)], 1))),
    lambda b, x: tf.gather_nd(x, tf.where(b.floats() > 0)),
    lambda b, x: tf.fill([raw.Size(input=x) * raw.Rank(input=x)], 1.0),
    lambda b, x: tf.fill(raw.ShapeN(input=[x, x])[1], 2.0),
)
on(
    Builder.ints,
    *named(INTEGER, lambda name, b, x: call(name, x, b.other(x)), 3),
    lambda b, x: tf.bitwise.invert(x),
    lambda b, x: tf.range(b.size()),
    lambda b, x: tf.one_hot(x, b.one(3, b.size()), axis=b.one(-1, 0, 1)),
    lambda b, x: tf.gather(b.one(b.weights(3, 2), b.variable(3, 2)), x),
    lambda b, x: tf.gather_nd(b.weights(3, 3, 2), x),
    lambda b, x: tf.math.bincount(x, minlength=3, maxlength=b.one(3, 4, None), axis=-1),
    lambda b, x: tf.sequence_mask(x, b.one(3, None)),
    lambda b, x: list(tf.unique(x)),
    lambda b, x: tf.gather(tf.unique(x).y * 2, tf.unique(b.one(x, b.ints(1))).idx),
    lambda b, x: (lambda y, at: tf.gather(y * 2, at))(*tf.unique(x)),
    lambda b, x: tf.math.unsorted_segment_sum(b.floats(), x, b.size()),
)


def look_up(b, x):
    with tf.init_scope():
        if b.one(True, False):
            table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        else:
            pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
            table = tf.lookup.StaticHashTable(pairs, 0)
    return table.lookup(x)


on(
    Builder.strings,
    *named(
        "StringLower StringUpper StringStrip StringLength EncodeBase64 DecodeBase64",
        lambda name, b, x: call(name, x),
    ),
    *named("StringToHashBucket StringToHashBucketFast", lambda name, b, x: call(name, x, 3)),
    look_up,
    lambda b, x: tf.strings.to_hash_bucket_strong(x, 3, [1, 2]),
    lambda b, x: tf.strings.to_number(tf.strings.as_string(tf.strings.length(x))),
    lambda b, x: tf.strings.regex_replace(x, b.one("a", tf.constant("a")), "b"),
    lambda b, x: tf.strings.regex_full_match(x, b.one("a", tf.constant("a"))),
    lambda b, x: tf.strings.unicode_transcode(x, "UTF-8", "UTF-8"),
    lambda b, x: tf.strings.substr(x, 0, b.one(1, b.size())),
    lambda b, x: tf.strings.join([x, b.one("-", b.strings())]),
    lambda b, x: tf.strings.reduce_join(x, b.axis(x)),
    lambda b, x: tf.io.decode_raw(tf.strings.substr(x + "__", 0, b.one(2, 3)), tf.uint8),
)


def batch_norm(name, b, x):
    size = b.one(x.shape[-1], b.size())
    training = b.one(True, False)
    moments = [[], []] if training else [tf.zeros([size]), tf.ones([size])]
    return call(name, x, tf.ones([size]), tf.ones([size]), *moments, is_training=training)[0]


def volume(b, x):
    x, padding = x[:, None], b.one("SAME", "VALID")
    if pool := b.one(tf.nn.max_pool3d, tf.nn.avg_pool3d, None, None):
        return pool(x, [1, 2, 2], 1, padding)
    kernel = b.weights(1, 2, 2, x.shape[-1], x.shape[-1])
    if b.one(True, False):
        return tf.nn.conv3d(x, kernel, [1] * 5, padding)
    return tf.nn.conv3d_transpose(x, kernel, tf.shape(x), 1)


def flat(x):
    """Flattening by a literal size depends on the rule's own shape being right."""
    return [x, tf.reshape(x, [-1, x.shape[1:].num_elements()]), tf.reshape(x, [-1, 2])]


on(
    lambda b: b.floats(4),
    *named("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm),
    *named(
        "ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea",
        lambda name, b, x: flat(call(name, x, [b.one(2, 3, b.size()), 2])),
    ),
    volume,
    lambda b, x: flat(
        b.one(tf.nn.conv2d, tf.nn.depthwise_conv2d)(
            x,
            b.weights(b.one(1, 2, 3), 2, x.shape[-1], 2),
            [1, *[b.one(1, 2, 3)] * 2, 1],
            b.one("SAME", "VALID"),
        )
    ),
    lambda b, x: flat(
        tf.nn.convolution(x, b.weights(2, 2, x.shape[-1], 2), 1, b.one("SAME", "VALID"), None, 2)
    ),
    lambda b, x: tf.batch_to_space(
        tf.space_to_batch(x, [2, b.one(1, 2)], [[0, 0]] * 2), [b.one(2, 2, 1), 2], [[0, 0]] * 2
    ),
    lambda b, x: flat(
        b.one(tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, 2, b.one(1, 2, 3), b.one("SAME", "VALID"))
    ),
    lambda b, x: tf.nn.conv2d_transpose(x, b.weights(2, 2, 2, x.shape[-1]), b.sizes(x), 1),
    lambda b, x: tf.nn.local_response_normalization(x),
)


def parse(b):
    features = {
        "pair": tf.io.FixedLenFeature([2], tf.float32),
        "ids": b.one(tf.io.VarLenFeature, tf.io.RaggedFeature)(tf.int64),
        "words": tf.io.VarLenFeature(tf.string),
        "floats": b.one(
            tf.io.VarLenFeature(tf.float32),
            tf.io.RaggedFeature(tf.float32),
            tf.io.FixedLenSequenceFeature([], tf.float32, True, b.one(0.0, 1.0)),
        ),
    }
    parsed = list(tf.io.parse_example(b.inputs["example"], features).values())
    return b.rng.sample(parsed, len(parsed))


def parse_as_tensorflow_1(b):
    *sparse, (pair,) = raw.ParseExample(
        serialized=b.inputs["example"],
        names=tf.constant([], tf.string),
        sparse_keys=["ids"],
        dense_keys=["pair"],
        dense_defaults=[tf.zeros([0])],
        sparse_types=[tf.int64],
        dense_shapes=[[2]],
    )
    return [pair, tf.SparseTensor(*[part for (part,) in sparse])]


def as_ids(x):
    text = x.values.dtype == tf.string
    numbers = tf.strings.to_hash_bucket_fast(x.values, 3) if text else x.values
    return x.with_values(tf.abs(tf.cast(numbers, tf.int64)))


def as_floats(x):
    return x.with_values(tf.cast(as_ids(x).values + 1, tf.float32))


def fill_and_reduce(name, b, x):
    x = b.one(as_ids(x), tf.sparse.fill_empty_rows(as_ids(x), 0)[0])
    if name.startswith("Sparse"):
        return call(name, b.one(b.weights(3, 2), b.floats(2)), x.values, x.indices[:, 0])
    rows = [x.dense_shape[b.one(0, 0, 1)]] * name.startswith("Unsorted")
    return call(name, as_floats(x).values, x.indices[:, b.one(0, 0, 1)], *rows)


steps(
    *[parse] * 4,
    parse_as_tensorflow_1,
    *[lambda b: tf.strings.split(b.strings(1))] * 2,
    lambda b: v1.string_split(b.strings(1)),
    lambda b: tf.sparse.from_dense(b.floats()),
)
on(
    Builder.sparse,
    *named(
        """SegmentSum SegmentMean SegmentMax SegmentMin UnsortedSegmentSum UnsortedSegmentMax
        UnsortedSegmentMin UnsortedSegmentProd SparseSegmentSum SparseSegmentMean
        SparseSegmentSqrtN""",
        fill_and_reduce,
        5,
    ),
    lambda b, x: [x.dense_shape, x.indices, x.values],
    lambda b, x: x.indices[:, b.one(0, 1, slice(1), slice(1, None))],
    lambda b, x: x.with_values(b.dense(rank=1)),
    lambda b, x: tf.sparse.to_dense(as_floats(x), b.one(0.0, 0.0, 1.0)),
    lambda b, x: tf.reduce_sum(tf.sparse.to_dense(as_floats(x), b.one(0.0, 1.0)), 1),
    lambda b, x: tf.sparse.to_dense(tf.SparseTensor(x.indices, x.values, [x.dense_shape[0], 3])),
    lambda b, x: list(tf.sparse.fill_empty_rows(as_ids(x), 0)),
    lambda b, x: tf.sparse.retain(x, as_ids(x).values > 0),
    lambda b, x: tf.sparse.reshape(x, b.one([x.dense_shape[0], -1], [-1, 1], [-1, 1, 2])),
    lambda b, x: tf.sparse.expand_dims(x, b.one(0, 1, 2)),
    lambda b, x: b.one(tf.sparse.reduce_sum, tf.sparse.reduce_max)(
        as_floats(x), b.one(0, 1, 1, None), b.one(True, False)
    ),
    lambda b, x: b.one(tf.nn.safe_embedding_lookup_sparse, tf.nn.embedding_lookup_sparse)(
        b.variable(3, 2), as_ids(x), b.one(None, as_floats(x)), b.one("sum", "mean", "sqrtn")
    ),
    lambda b, x: tf.sparse.sparse_dense_matmul(
        tf.SparseTensor(x.indices, as_floats(x).values, [x.dense_shape[0], 3]), b.weights(3, 2)
    ),
    lambda b, x: tf.RaggedTensor.from_value_rowids(
        x.values, x.indices[:, 0], b.one(None, x.dense_shape[0]), validate=False
    ),
)
on(
    Builder.ragged,
    lambda b, x: b.one(x.values, x.row_splits, x.row_lengths(), x.value_rowids(), x.row_starts()),
    lambda b, x: x.to_tensor(shape=b.one(None, [None, 2], [3, 2], [b.size(), 2])),
    lambda b, x: x.to_sparse(),
    lambda b, x: b.one(tf.reduce_sum, tf.reduce_mean, tf.reduce_max)(as_floats(x), b.one(1, 1, 0)),
    lambda b, x: tf.gather(b.weights(3, 2), as_ids(x)),
    lambda b, x: tf.gather(x.values, x.row_starts()),
    lambda b, x: tf.math.bincount(as_ids(x), minlength=3, maxlength=3, axis=-1),
    lambda b, x: tf.strings.ngrams(
        tf.strings.split(b.strings(1)), [1, 2], **b.one({}, {}, {"pad_values": "_"})
    ).to_tensor(shape=[None, 3]),
)


def nested(b, *operands):
    """A float tensor that is made from `operands`, and from tensors outside its function."""
    outside, b.made = b.made, [*b.made, *operands]
    try:
        b.grow(b.one(1, 2))
        return b.floats()
    finally:
        b.made = outside


def checked(b, x):
    holds = b.one(
        lambda: tf.reduce_all(x > -1.9),
        lambda: tf.reduce_any(x > 1.5),
        lambda: tf.reduce_all(x > -1.9) & tf.reduce_all(b.floats() < 9),
        lambda: tf.reduce_all(x > -1.9) | tf.reduce_any(x > 1.5),
        lambda: call(b.one(*INTEGER.split()[-6:]), b.size(), b.one(0, 1, 2, b.size())),
    )()
    with tf.control_dependencies([b.one(tf.Assert, call_assert)(holds, [x])]):
        return tf.identity(x)


def call_assert(holds, data):
    return raw.Assert(condition=holds, data=data)


def repeated(b, x):
    def step(count, value):
        return count + 1, nested(b, value)

    times = b.one(2, b.size())
    anything = [tf.TensorShape([]), tf.TensorShape([None] * x.shape.rank)]
    return tf.while_loop(lambda count, _: count < times, step, (0, x), anything)[1]


def collected(b, x):
    """As `tf.map_fn` is written, and in some ways that only look like it."""
    rows, start, stride = b.size(), b.one(0, 0, 0, 1), b.one(1, 1, 1, 2)
    items = tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x)
    empty = tf.TensorArray(x.dtype, rows)

    def step(at, results):
        item = items.read(b.one(at, at, at, 0, rows - 1 - at))
        return at + stride, b.one(results, results, results, empty).write(at, item * 2)

    count = b.one(rows, tf.shape(x)[0], raw.TensorListLength(input_handle=items.flow))
    return tf.while_loop(lambda at, _: at < count, step, (start, empty))[1].stack()


on(
    Builder.floats,
    checked,
    checked,
    repeated,
    collected,
    lambda b, x: tf.zeros(
        [raw.TensorListLength(input_handle=raw.TensorListFromTensor(tensor=x, element_shape=-1))]
    ),
    lambda b, x: tf.map_fn(lambda row: nested(b, row), x),
    lambda b, x: tf.scan(lambda total, row: total + row, x),
    lambda b, x: tf.transpose(tf.scan(lambda total, row: total + row, tf.transpose(x))),
    lambda b, x: tf.function(lambda: nested(b, x), autograph=False)(),
    lambda b, x: tf.cond(
        b.one(b.size() > 2, tf.reduce_all(x > -1.9), b.variable() > 0),
        lambda: nested(b, x),
        lambda: x,
    ),
    lambda b, x: tf.switch_case(b.size(), [lambda: x, lambda: -x, lambda: nested(b, x)]),
)
