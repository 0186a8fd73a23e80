# A queue with 100Gi of GPU memory, and a Job that is charged 60Gi: 30Gi on each of two GPUs.
# Kueue's configuration must map the fraction classes to fractions.memory, as docs/integrations/kueue.md shows.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: any-gpu
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: research
spec:
  namespaceSelector: {}
  preemption:
    withinClusterQueue: LowerPriority
  resourceGroups:
  - coveredResources: [fractions.memory]
    flavors:
    - name: any-gpu
      resources:
      - {name: fractions.memory, nominalQuota: 100Gi}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: research
spec:
  clusterQueue: research
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels:
    kueue.x-k8s.io/queue-name: research
spec:
  template:
    metadata:
      annotations:
        nvidia.com/container.trainer.gpu-memory.request: "30Gi"
        gpu-fraction-num-devices: "2"
    spec:
      restartPolicy: Never
      containers:
      - name: trainer
        image: gpufrac.invalid/workload:1
        command: [gpu-alloc, --hold, 24Gi]
