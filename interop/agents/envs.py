"""The clients' versions, and their environments."""

from pathlib import Path

from benchmarks.envs import ensure_env, ensure_npm_env

PYTHON_CLIENTS = (
    "llm-comply==0.5.0",
    "openai-agents==0.30.0",
    "pydantic-ai-slim[openai,anthropic]==2.84.0",
    "langchain-anthropic==1.9.3",
)
NODE_CLIENTS = (
    "openai@7.79.0",
    "@anthropic-ai/sdk@1.25.0",
    "ai@7.0.184",
    "@ai-sdk/openai@4.0.133",
    "@ai-sdk/anthropic@4.0.119",
    "zod@4.6.7",
)


def python_env() -> Path:
    return ensure_env("agents-python", PYTHON_CLIENTS)


def node_env() -> Path:
    return ensure_npm_env("agents-node", *NODE_CLIENTS)
