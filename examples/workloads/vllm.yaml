# vLLM on exactly 24Gi of a GPU, running at the same time as its neighbours.
# CUDA reports 24Gi as the GPU's total, so --gpu-memory-utilization is a part of that. There is no burst
# limit, because vLLM would size its cache from it and never give the memory back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        nvidia.com/container.vllm.gpu-memory.request: 24Gi
        nvidia.com/container.vllm.gpu-compute.mode: sm-sharing
    spec:
      enableServiceLinks: false # The Service would set VLLM_PORT to a URL.
      containers:
      - name: vllm
        image: vllm/vllm-openai:v0.11.0
        args:
        - --model=Qwen/Qwen2.5-7B-Instruct
        - --max-model-len=8192
        - --gpu-memory-utilization=0.9
        ports:
        - {name: http, containerPort: 8000}
        readinessProbe:
          httpGet: {path: /health, port: http}
        volumeMounts:
        - {name: shm, mountPath: /dev/shm}
      volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
  - {name: http, port: 80, targetPort: http}
