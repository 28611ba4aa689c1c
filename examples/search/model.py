"""Text in, the best titles out. Its model.yaml names the versions of the three parts."""

import asyncio

import numpy as np


class Model:
    inputs = {"text": ("string", [-1])}
    outputs = {"titles": ("string", [-1, 3]), "scores": ("float32", [-1, 3])}
    row_wise = True

    def __init__(self, context):
        self.context = context
        self.titles = np.array((context.path / "titles.txt").read_text().splitlines(), object)

    async def predict(self, text):
        encoded, items = await asyncio.gather(
            self.context.predict("encoder", {"text": text}),
            self.context.predict("items", {"keys": np.arange(len(self.titles))}),
        )
        pair = {"queries": encoded["vectors"], "items": items["values"]}
        scores = (await self.context.predict("ranker", pair))["scores"]
        best = np.argsort(-scores)[:, :3]
        return {"titles": self.titles[best], "scores": np.take_along_axis(scores, best, 1)}
