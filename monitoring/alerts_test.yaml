# Run with `promtool test rules`. Series have a sample a minute. A check with no exp_alerts expects none.
rule_files: [alerts.yaml]
tests:
- name: a target of ours is down, and someone else's
  input_series:
  - series: up{job="gpufrac-plugin", instance="a"}
    values: 0x10 1x5
  - series: up{job="other", instance="b"}
    values: 0x15
  alert_rule_test:
  - {alertname: GpufracDown, eval_time: 4m}
  - alertname: GpufracDown
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: critical, job: gpufrac-plugin, instance: a}
      exp_annotations:
        summary: a of gpufrac-plugin does not answer.
        description: Containers that claim GPUs cannot start without it. Read its pod's log.
  - {alertname: GpufracDown, eval_time: 12m}

- name: one GPU of two becomes unhealthy and recovers
  input_series:
  - series: gpufrac_gpu_healthy{node="a", UUID="GPU-1"}
    values: 1 1 0 0 0 1
  - series: gpufrac_gpu_healthy{node="a", UUID="GPU-2"}
    values: 1x5
  alert_rule_test:
  - {alertname: GpufracGpuUnhealthy, eval_time: 2m}
  - alertname: GpufracGpuUnhealthy
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: critical, node: a, UUID: GPU-1}
      exp_annotations:
        summary: GPU-1 on a is unhealthy.
        description: No new pod is scheduled onto it. The node's GpuUnhealthy event gives the cause.
  - {alertname: GpufracGpuUnhealthy, eval_time: 5m}

- name: one node lacks its toolkit, and another has excluded a GPU and cordoned one
  input_series:
  - series: gpufrac_withheld_gpus{node="a", reason="toolkit"}
    values: 8x20
  - series: gpufrac_withheld_gpus{node="a", reason="hook"}
    values: 0x20
  - series: gpufrac_withheld_gpus{node="b", reason="excluded"}
    values: 1x20
  - series: gpufrac_withheld_gpus{node="b", reason="cordoned"}
    values: 1x20
  alert_rule_test:
  - {alertname: GpufracGpuWithheld, eval_time: 14m}
  - alertname: GpufracGpuWithheld
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: critical, node: a, reason: toolkit}
      exp_annotations:
        summary: "a is not offering some GPUs (reason: toolkit)."
        description: Run `gpufrac status` for the cause and the fix.

- name: a fails again and again, b once
  input_series:
  - series: gpufrac_prepare_errors_total{instance="a"}
    values: 0+1x20
  - series: gpufrac_prepare_errors_total{instance="b"}
    values: 0 1x20
  alert_rule_test:
  - {alertname: GpufracPrepareFailing, eval_time: 9m}
  - alertname: GpufracPrepareFailing
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: a keeps failing to prepare a claim.
        description: A pod is stuck. Its FailedPrepareDynamicResources event gives the cause.

- name: a refuses every five minutes, b once
  input_series:
  - series: gpufrac_hook_errors_total{instance="a"}
    values: 0 1x4 2x4 3x4 4x4
  - series: gpufrac_hook_errors_total{instance="b"}
    values: 0 1x20
  alert_rule_test:
  - {alertname: GpufracContainerRefused, eval_time: 14m}
  - alertname: GpufracContainerRefused
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: a keeps refusing to start a container.
        description: The pod's ContainerRefused event gives the cause.

- name: half of a's prepares are slow, and one in twenty of b's
  input_series:
  - series: gpufrac_prepare_duration_seconds_bucket{instance="a", le="2.5"}
    values: 0+10x20
  - series: gpufrac_prepare_duration_seconds_bucket{instance="a", le="10.0"}
    values: 0+20x20
  - series: gpufrac_prepare_duration_seconds_bucket{instance="a", le="+Inf"}
    values: 0+20x20
  - series: gpufrac_prepare_duration_seconds_bucket{instance="b", le="2.5"}
    values: 0+19x20
  - series: gpufrac_prepare_duration_seconds_bucket{instance="b", le="10.0"}
    values: 0+20x20
  - series: gpufrac_prepare_duration_seconds_bucket{instance="b", le="+Inf"}
    values: 0+20x20
  alert_rule_test:
  - {alertname: GpufracPrepareSlow, eval_time: 14m}
  - alertname: GpufracPrepareSlow
    eval_time: 17m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: a takes over 2.5 s to prepare one claim in ten.
        description: A claim's trace shows which step takes the time.

- name: a fails again and again, b once
  input_series:
  - series: gpufrac_admission_errors_total{instance="a", webhook="guard"}
    values: 0+1x20
  - series: gpufrac_admission_errors_total{instance="b", webhook="guard"}
    values: 0 1x20
  alert_rule_test:
  - {alertname: GpufracAdmissionFailing, eval_time: 9m}
  - alertname: GpufracAdmissionFailing
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: critical, webhook: guard, instance: a}
      exp_annotations:
        summary: The guard webhook on a cannot decide requests.
        description: Those requests are refused. Read the controller's log.

- name: a restores a limit, and b's plugin restarts
  input_series:
  - series: gpufrac_limits_restored_total{instance="a"}
    values: 0 0 1x40
  - series: gpufrac_limits_restored_total{instance="b"}
    values: 3 3 0x40
  alert_rule_test:
  - {alertname: GpufracLimitRestored, eval_time: 1m}
  - alertname: GpufracLimitRestored
    eval_time: 2m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: a found a container without its memory limit.
        description: The plugin set the limit again. Check for a driver reload, or another program that sets limits.
  - {alertname: GpufracLimitRestored, eval_time: 35m}

- name: neither has MPS, and only a needs it
  input_series:
  - series: gpufrac_mps_ready{instance="a"}
    values: 0x5
  - series: gpufrac_mps_ready{instance="b"}
    values: 0x5
  - series: gpufrac_gpu_mode{instance="a", mode="sm-sharing"}
    values: 1x5
  - series: gpufrac_gpu_mode{instance="b", mode="sm-sharing"}
    values: 0x5
  alert_rule_test:
  - {alertname: GpufracMpsDown, eval_time: 1m}
  - alertname: GpufracMpsDown
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: critical, instance: a}
      exp_annotations:
        summary: a has sm-sharing claims and no MPS daemon.
        description: Their containers cannot use the GPU. Read the log of that node's MPS pod.

- name: three restarts on a, two on b
  input_series:
  - series: gpufrac_mps_restarts_total{instance="a"}
    values: 0x30 1 2 3x40
  - series: gpufrac_mps_restarts_total{instance="b"}
    values: 0x30 1 2x40
  alert_rule_test:
  - {alertname: GpufracMpsRestarting, eval_time: 32m}
  - alertname: GpufracMpsRestarting
    eval_time: 33m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: The MPS daemon beside a keeps restarting.
        description: Each restart ends every sm-sharing container on the node. Read the log of its MPS pod.
  - {alertname: GpufracMpsRestarting, eval_time: 70m}

- name: three reclaims on a, and as many losses of MPS on b
  input_series:
  - series: gpufrac_evictions_total{instance="a", reason="reclaimed"}
    values: 0x30 1 2 3
  - series: gpufrac_evictions_total{instance="b", reason="mps_lost"}
    values: 0x30 1 2 3
  alert_rule_test:
  - {alertname: GpufracEvictionsFrequent, eval_time: 32m}
  - alertname: GpufracEvictionsFrequent
    eval_time: 33m
    exp_alerts:
    - exp_labels: {severity: warning, reason: reclaimed, instance: a}
      exp_annotations:
        summary: Containers on a keep being evicted for using GPU memory above their request.
        description: Raise the request of the pods that have MemoryReclaimed events.

- name: a plugin's policy is bad until it is fixed, and then a controller's
  input_series:
  - series: gpufrac_policy_valid{instance="a"}
    values: 0x6 1
  - series: gpufrac_controller_policy_valid{instance="b"}
    values: 1x7 0x6
  alert_rule_test:
  - {alertname: GpufracPolicyInvalid, eval_time: 4m}
  - alertname: GpufracPolicyInvalid
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations:
        summary: a cannot use its policy file.
        description: The last valid policy stays in force. The pod's log names the mistake.
  - {alertname: GpufracPolicyInvalid, eval_time: 7m}
  - alertname: GpufracPolicyInvalid
    eval_time: 14m
    exp_alerts:
    - exp_labels: {severity: warning, instance: b}
      exp_annotations:
        summary: b cannot use its policy file.
        description: The last valid policy stays in force. The pod's log names the mistake.

- name: one container is full, one has room, and one's use is unknown
  input_series:
  - series: gpufrac_container_memory_used_bytes{namespace="ml", pod="full", container="app"}
    values: 96x20
  - series: gpufrac_container_memory_limit_bytes{namespace="ml", pod="full", container="app"}
    values: 100x20
  - series: gpufrac_container_memory_used_bytes{namespace="ml", pod="roomy", container="app"}
    values: 90x20
  - series: gpufrac_container_memory_limit_bytes{namespace="ml", pod="roomy", container="app"}
    values: 100x20
  - series: gpufrac_container_memory_limit_bytes{namespace="ml", pod="unknown", container="app"}
    values: 100x20
  alert_rule_test:
  - {alertname: GpufracContainerNearLimit, eval_time: 14m}
  - alertname: GpufracContainerNearLimit
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: info, namespace: ml, pod: full, container: app}
      exp_annotations:
        summary: app of ml/full is near its GPU memory limit.
        description: It uses over 95% of it. Unless it fills its share on purpose, raise the limit.

- name: a container and a whole GPU pass 8 hours, and then the container computes
  input_series:
  - series: gpufrac_container_idle_seconds{node="a", gpu="0", pod="notebook"}
    values: 28680+60x4 0x3
  - series: gpufrac_gpu_whole_idle_seconds{node="a", gpu="1"}
    values: 28380+60x9
  alert_rule_test:
  - {alertname: GpufracShareIdle, eval_time: 2m}
  - alertname: GpufracShareIdle
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: info, node: a, gpu: "0", pod: notebook}
      exp_annotations:
        summary: A share of GPU 0 on a has used no compute for 8 hours.
        description: No other pod can book its memory. `gpufrac top -A --idle 8h` says whose it is.
  - {alertname: GpufracShareIdle, eval_time: 6m}
  - alertname: GpufracShareIdle
    eval_time: 8m
    exp_alerts:
    - exp_labels: {severity: info, node: a, gpu: "1"}
      exp_annotations:
        summary: A share of GPU 1 on a has used no compute for 8 hours.
        description: No other pod can book its memory. `gpufrac top -A --idle 8h` says whose it is.
