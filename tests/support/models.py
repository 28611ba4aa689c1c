"""Real SavedModels for tests, each exported once."""

import shutil
import tempfile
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
