# Three workers with 30Gi each, which Volcano starts together or not at all.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: gang
spec:
  schedulerName: volcano
  minAvailable: 3
  tasks:
  - name: worker
    replicas: 3
    # Volcano's defaults, written out: it refuses a second `kubectl apply` that would drop them.
    minAvailable: 3
    maxRetry: 3
    template:
      metadata:
        annotations:
          nvidia.com/container.worker.gpu-memory.request: "30Gi"
      spec:
        restartPolicy: Never
        containers:
        - name: worker
          image: gpufrac.invalid/workload:1
          command: [gpu-alloc, --hold, 24Gi]
