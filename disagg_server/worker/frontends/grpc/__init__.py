"""The gRPC front: `trtllm.TrtllmService`, translated to and from the engine seam."""
