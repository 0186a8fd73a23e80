# Three workers with 30Gi each, which KAI starts together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: gang
  annotations:
    kai.scheduler/batch-min-member: "3"
spec:
  parallelism: 3
  completions: 3
  template:
    metadata:
      labels:
        kai.scheduler/queue: default-queue
      annotations:
        nvidia.com/container.worker.gpu-memory.request: "30Gi"
    spec:
      schedulerName: kai-scheduler
      restartPolicy: Never
      containers:
      - name: worker
        image: gpufrac.invalid/workload:1
        command: [gpu-alloc, --hold, 24Gi]
