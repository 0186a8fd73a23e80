# An embedding service on 4Gi and a quarter of the SMs, which gains replicas as they get busy.
# The autoscaler needs a metrics adapter: see prometheus-adapter-values.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embeddings
spec:
  selector:
    matchLabels: {app: embeddings}
  template:
    metadata:
      labels: {app: embeddings}
      annotations:
        nvidia.com/container.server.gpu-memory.request: 4Gi
        nvidia.com/container.server.gpu-compute.mode: sm-sharing
        fractions.dra.internal/compute-percent: "25"
    spec:
      containers:
      - name: server
        # Its image is built for one GPU architecture. This one is for H100s.
        image: ghcr.io/huggingface/text-embeddings-inference:hopper-1.8
        args: [--model-id=BAAI/bge-large-en-v1.5, --port=8080]
        ports:
        - {name: http, containerPort: 8080}
        readinessProbe:
          httpGet: {path: /health, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: embeddings
spec:
  selector: {app: embeddings}
  ports:
  - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: embeddings
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: embeddings}
  minReplicas: 2
  maxReplicas: 12
  metrics:
  - type: Pods
    pods:
      # 1 when a replica uses all of its own quarter, whatever its neighbours do.
      metric: {name: gpufrac_container_sm_fraction_utilization_ratio}
      target: {type: AverageValue, averageValue: 700m}
