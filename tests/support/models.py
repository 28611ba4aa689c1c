"""Real SavedModels for tests, each exported once."""

import json
import shutil
import tempfile
import textwrap
from pathlib import Path

import numpy as np


def _affine(path, offset):
    """y = x + offset, so that an answer tells which export gave it."""
    from tests.conformance.make_models import affine

    affine(path, 1.0, float(offset))


def _tool(path, offset=0, fault=""):
    """Waits on request, counts, and can be made to misbehave on inputs above 1."""
    import tensorflow as tf

    from tests.conformance.make_models import save, signature, spec

    shift, count = tf.Variable(float(offset)), tf.Variable(0.0)
    vector = spec("float32", None)

    def sleep(seconds):
        # A dataset is the one stock op that waits without computing.
        from tensorflow.python.data.experimental.ops import testing

        rows = tf.data.Dataset.from_tensors(0.0).apply(
            lambda rows: testing._SleepDataset(rows, tf.cast(seconds * 1e6, tf.int64))
        )
        return rows.get_single_element()

    def default(x):
        live = tf.reduce_max(x) > 1
        if fault == "nan":
            return {"y": tf.where(live, np.nan, x + shift)}
        if fault == "throws":
            with tf.control_dependencies([tf.Assert(~live, ["refused"])]):
                return {"y": x + shift}
        if fault == "slow":
            return {"y": x + shift + sleep(tf.constant(0.06))}
        return {"z" if fault == "renamed" else "y": x + shift}

    signatures = {
        "serving_default": signature(default, x=vector),
        "wait": signature(lambda x: {"y": x + shift + sleep(tf.reduce_max(x))}, x=vector),
        "size": signature(lambda x: {"y": x * 0 + tf.cast(tf.size(x), "float32")}, x=vector),
    }
    if fault == "counts":
        signatures["add"] = signature(
            lambda x: {"y": count.assign_add(1.0 + sleep(tf.reduce_max(x)))[None]}, x=vector
        )
    save(path, signatures, shift=shift, count=count)


def _vocabulary(path):
    import tensorflow as tf

    from tests.conformance.make_models import signature, spec

    with tempfile.TemporaryDirectory() as scratch:
        words = Path(scratch, "words.txt")
        words.write_text("a\nb\nc\n")
        root = tf.Module()
        root.table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
        )
        root.scale = tf.Variable(10, dtype=tf.int64)
        look = signature(lambda x: {"y": root.table.lookup(x) * root.scale}, x=spec("string", None))
        tf.saved_model.save(root, str(path), signatures=look)


def _heavy(path, megabytes, offset=0):
    import tensorflow as tf

    from tests.conformance.make_models import save, signature, spec

    weights = [tf.Variable(tf.fill([5_000_000], float(offset))) for _ in range(megabytes // 20)]
    body = signature(
        lambda x: {"y": x + tf.reduce_max([w[0] for w in weights])}, x=spec("float32", None)
    )
    save(path, {"serving_default": body}, **{f"w{i}": w for i, w in enumerate(weights)})


class Exports:
    def __init__(self, root):
        self.root = root

    def path(self, kind, *arguments):
        path = self.root / "-".join(map(str, (kind, *arguments)))
        if not path.exists():
            from tests.conformance import make_models

            build = globals().get(f"_{kind}") or getattr(make_models, kind)
            build(path, *arguments)
        return path

    def publish(self, target, kind, *arguments):
        """Appears at once, as a rename does."""
        draft = target.with_name("draft")
        shutil.copytree(self.path(kind, *arguments), draft)
        draft.rename(target)
        return target.parent


def write_table(folder, offset):
    """A lookup table loads in no time, for tests that need no TensorFlow."""
    draft = folder.with_name("draft")
    draft.mkdir(parents=True)
    np.savez(draft / "table.npz", keys=np.arange(100), values=np.arange(100.0) + offset)
    draft.rename(folder)
    return folder.parent


def write_python(folder, code, uses=None, **files):
    draft = folder.with_name("draft")
    draft.mkdir(parents=True)
    (draft / "model.py").write_text(textwrap.dedent(code))
    if uses is not None:
        (draft / "model.yaml").write_text(json.dumps({"uses": uses}))
    for name, text in files.items():
        (draft / f"{name}.py").write_text(text)
    draft.rename(folder)
    return folder.parent


def write_onnx(folder, offset, size=1, external=False):
    """y = x + offset, and `loud` is `text` twice."""
    from onnx import TensorProto, helper, numpy_helper, save

    draft = folder.with_name("draft")
    draft.mkdir(parents=True)
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            helper.make_node("Add", ["x", "w"], ["y"]),
            helper.make_node("StringConcat", ["text"] * 2, ["loud"]),
        ],
        "g",
        [value("x", TensorProto.FLOAT, ["n"]), value("text", TensorProto.STRING, ["m"])],
        [value("y", TensorProto.FLOAT, ["n"]), value("loud", TensorProto.STRING, ["m"])],
        [numpy_helper.from_array(np.full(size, offset, "f"), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    save(
        model,
        draft / "model.onnx",
        save_as_external_data=external,
        location="w.bin",
        size_threshold=0,
    )
    draft.rename(folder)
    return folder.parent
