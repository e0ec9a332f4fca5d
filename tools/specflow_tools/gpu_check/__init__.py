"""`tools/gpu-check`. It needs only the standard library, so that it starts on any machine."""
