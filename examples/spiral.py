"""A small real task for the examples: which of three spiral arms is a point on?"""

from pathlib import Path

import keras
import numpy as np


def points(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    arms, radii = random.integers(0, 3, count), random.uniform(0.1, 1, count)
    angles = arms * 2 * np.pi / 3 + 3 * radii + random.normal(0, 0.15, count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1).astype("f"), arms


def train(path: Path, seed: int = 0, shift_labels: int = 0) -> float:
    """Exports to `path`, and returns the accuracy on fresh points."""
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(32, "relu")]
    model = keras.Sequential(
        [keras.Input((2,), name="point"), *layers, keras.layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    inputs, arms = points(3000, seed)
    model.fit(inputs, (arms + shift_labels) % 3, batch_size=128, epochs=10, verbose=0)
    model.export(str(path), verbose=False)
    inputs, arms = points(1000, 99)
    return float(np.mean(np.argmax(model(inputs), 1) == arms))
