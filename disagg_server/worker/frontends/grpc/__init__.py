"""The gRPC frontend: `trtllm.TrtllmService`, translated to and from the engine seam."""
