"""The bundle format and its onnxruntime session. Nothing here imports torch."""
