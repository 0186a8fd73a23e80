# Gets two GPUs to itself where the controller has --translate-whole-gpus.
apiVersion: batch/v1
kind: Job
metadata:
  name: whole
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: app
        image: gpufrac.invalid/workload:1
        command: [gpu-alloc]
        resources:
          limits:
            nvidia.com/gpu: 2
