"""Facts about a signature's graph, found without TensorFlow's runtime.

An op that no rule knows gets the cautious answer.
"""
