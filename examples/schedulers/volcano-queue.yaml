# A queue with 100Gi of GPU memory in each mode, and a Job that is charged 60Gi: 30Gi on each of two GPUs.
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: research
spec:
  capability:
    memory.deviceclass/fraction-time-slicing: 100Gi
    memory.deviceclass/fraction-sm-sharing: 100Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        scheduling.volcano.sh/queue-name: research
        nvidia.com/container.trainer.gpu-memory.request: "30Gi"
        gpu-fraction-num-devices: "2"
    spec:
      schedulerName: volcano
      restartPolicy: Never
      containers:
      - name: trainer
        image: gpufrac.invalid/workload:1
        command: [gpu-alloc, --hold, 24Gi]
