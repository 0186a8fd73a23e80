# Written for NVIDIA's device plugin. With ../policies/device-plugin.yaml as the policy, two light pods get
# half of GPU 0 each, and eight heavy ones an eighth of GPU 1.
apiVersion: v1
kind: Pod
metadata:
  name: light
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold]
    resources:
      limits:
        nvidia.com/gpu-light: 1
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: heavy
spec:
  replicas: 8
  selector:
    matchLabels: {app: heavy}
  template:
    metadata:
      labels: {app: heavy}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: app
        image: gpufrac.invalid/workload:1
        command: [gpu-alloc, --hold]
        resources:
          limits:
            nvidia.com/gpu-heavy: 1
