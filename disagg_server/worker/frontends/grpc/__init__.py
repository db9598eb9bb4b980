"""The gRPC frontend: serves `trtllm.TrtllmService` from any `Engine`."""
