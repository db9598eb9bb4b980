"""The protocols by which clients reach an engine: HTTP, gRPC and Dynamo."""
