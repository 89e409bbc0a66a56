"""OpenVINO GenAI and ONNX Runtime GenAI, each of which runs in an environment of its own."""
