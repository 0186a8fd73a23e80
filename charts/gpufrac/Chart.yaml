apiVersion: v2
name: gpufrac
description: A Kubernetes DRA driver that splits NVIDIA GPUs into enforced memory fractions
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
