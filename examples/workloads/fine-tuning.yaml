# A fine-tuning run on 36Gi of each of four different GPUs of one node, with one process for each.
# It is time-sliced, so that a fault in it does not reach its neighbours.
apiVersion: batch/v1
kind: Job
metadata:
  name: fine-tuning
spec:
  backoffLimit: 2
  template:
    metadata:
      annotations:
        nvidia.com/container.trainer.gpu-memory.request: 36Gi
        gpu-fraction-num-devices: "4"
    spec:
      restartPolicy: Never
      containers:
      - name: trainer
        image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
        command: [sh, -c]
        args:
        - >-
          pip install trl peft &&
          trl sft --num_processes 4 --use_peft --bf16 true
          --model_name_or_path Qwen/Qwen2.5-1.5B --dataset_name trl-lib/Capybara --output_dir /output
        volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: output, mountPath: /output}
      volumes:
      # NCCL needs more shared memory than a container has.
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 4Gi}
      # Put a persistent volume here to keep the result.
      - name: output
        emptyDir: {}
