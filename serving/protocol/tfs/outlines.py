"""TensorFlow Serving's requests with their inner messages left as bytes, which parse faster."""

from serving.protocol.schemas import Schema

# A message that comes in several parts is their merge, so each part is kept.
_SCHEMA = Schema(
    "outlines",
    {
        "FirstField": "1 parts bytes[]",
        "PredictRequest": "1 model_spec bytes[], 2 inputs {bytes}, 3 output_filter string[]",
        "ExamplesRequest": "1 model_spec bytes[], 2 input Input",
        "Input": "1 example_list Examples|, 2 example_list_with_context Examples|",
        "Examples": "1 examples bytes[], 2 context bytes[]",
    },
)
FirstField = _SCHEMA["FirstField"]  # The model_spec, or a MultiInference's tasks.
PredictRequest = _SCHEMA["PredictRequest"]
ExamplesRequest = _SCHEMA["ExamplesRequest"]  # Of Classify, Regress or MultiInference.
