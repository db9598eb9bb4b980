"""An OpenAI-compatible proxy for disaggregated LLM serving.

The public surface is the command line, the config file, the HTTP and gRPC routes, and the names
that `disagg_server.planner.manifest` exports. All else is internal, and may change in any release.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
