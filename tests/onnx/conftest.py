"""onnxruntime reports to its makers, unless this is set before it is imported."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
