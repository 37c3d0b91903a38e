apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llm-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: llm-gateway }
