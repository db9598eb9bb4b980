apiVersion: v2
name: disagg-server
description: An OpenAI-compatible proxy for disaggregated LLM serving, with its pools of workers
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"  # for the sleep in the workers' preStop hook
