apiVersion: v2
name: skein
description: A distributed inference server for RWKV language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [rwkv, llm, inference]
