"""What a probe is: its card, its ONNX runtime, and the traces and flags that it produces."""
