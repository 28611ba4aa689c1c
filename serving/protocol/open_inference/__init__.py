"""The Open Inference Protocol, also known as KServe v2, with Triton's extensions."""
