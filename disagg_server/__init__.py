"""An OpenAI-compatible proxy for disaggregated LLM serving.

The public surface is the command line, the config file and the HTTP routes. Every module in this
package is internal, and may change in any release.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
