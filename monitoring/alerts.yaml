# A Prometheus rule file. alerts_test.yaml holds its unit tests.
groups:
- name: gpufrac
  rules:
  - alert: GpufracDown
    expr: up{job=~".*gpufrac.*"} == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: "{{ $labels.instance }} of {{ $labels.job }} does not answer."
      description: Containers that claim GPUs cannot start without it. Read its pod's log.

  - alert: GpufracGpuUnhealthy
    expr: gpufrac_gpu_healthy == 0
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: "{{ $labels.UUID }} on {{ $labels.node }} is unhealthy."
      description: No new pod is scheduled onto it. The node's GpuUnhealthy event gives the cause.

  # A node that has just booted may take minutes to get its driver, its toolkit and its fabric.
  - alert: GpufracGpuWithheld
    expr: >-
      gpufrac_withheld_gpus{reason!~"cordoned|leaving|reserving|excluded|mig|unified-memory|reconfiguring|unhealthy"} > 0
    for: 15m
    labels:
      severity: critical
    annotations:
      summary: "{{ $labels.node }} is not offering some GPUs (reason: {{ $labels.reason }})."
      description: Run `gpufrac status` for the cause and the fix.

  # The kubelet tries a claim again after up to 90 s, and a container after up to 5 minutes. Each window
  # spans that gap, and is shorter than its `for`, so that a single failure raises nothing.
  - alert: GpufracPrepareFailing
    expr: increase(gpufrac_prepare_errors_total[5m]) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: "{{ $labels.instance }} keeps failing to prepare a claim."
      description: A pod is stuck. Its FailedPrepareDynamicResources event gives the cause.

  - alert: GpufracContainerRefused
    expr: increase(gpufrac_hook_errors_total[10m]) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: "{{ $labels.instance }} keeps refusing to start a container."
      description: The pod's ContainerRefused event gives the cause.

  - alert: GpufracPrepareSlow
    expr: histogram_quantile(0.9, rate(gpufrac_prepare_duration_seconds_bucket[10m])) > 2.5
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: "{{ $labels.instance }} takes over 2.5 s to prepare one claim in ten."
      description: A claim's trace shows which step takes the time.

  - alert: GpufracAdmissionFailing
    expr: increase(gpufrac_admission_errors_total[5m]) > 0
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: "The {{ $labels.webhook }} webhook on {{ $labels.instance }} cannot decide requests."
      description: Those requests are refused. Read the controller's log.

  - alert: GpufracLimitRestored
    expr: increase(gpufrac_limits_restored_total[30m]) > 0
    labels:
      severity: warning
    annotations:
      summary: "{{ $labels.instance }} found a container without its memory limit."
      description: The plugin set the limit again. Check for a driver reload, or another program that sets limits.

  - alert: GpufracMpsDown
    expr: gpufrac_mps_ready == 0 and on (job, instance) gpufrac_gpu_mode{mode="sm-sharing"} == 1
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: "{{ $labels.instance }} has sm-sharing claims and no MPS daemon."
      description: Their containers cannot use the GPU. Read the log of that node's MPS pod.

  - alert: GpufracMpsRestarting
    expr: increase(gpufrac_mps_restarts_total[30m]) > 2.5
    labels:
      severity: warning
    annotations:
      summary: "The MPS daemon beside {{ $labels.instance }} keeps restarting."
      description: Each restart ends every sm-sharing container on the node. Read the log of its MPS pod.

  - alert: GpufracEvictionsFrequent
    expr: increase(gpufrac_evictions_total{reason="reclaimed"}[30m]) > 2.5
    labels:
      severity: warning
    annotations:
      summary: "Containers on {{ $labels.instance }} keep being evicted for using GPU memory above their request."
      description: Raise the request of the pods that have MemoryReclaimed events.

  - alert: GpufracPolicyInvalid
    expr: gpufrac_policy_valid == 0 or gpufrac_controller_policy_valid == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: "{{ $labels.instance }} cannot use its policy file."
      description: The last valid policy stays in force. The pod's log names the mistake.

  - alert: GpufracContainerNearLimit
    expr: gpufrac_container_memory_used_bytes / gpufrac_container_memory_limit_bytes > 0.95
    for: 15m
    labels:
      severity: info
    annotations:
      summary: "{{ $labels.container }} of {{ $labels.namespace }}/{{ $labels.pod }} is near its GPU memory limit."
      description: It uses over 95% of it. Unless it fills its share on purpose, raise the limit.

  - alert: GpufracShareIdle
    expr: gpufrac_container_idle_seconds > 8 * 3600 or gpufrac_gpu_whole_idle_seconds > 8 * 3600
    labels:
      severity: info
    annotations:
      summary: "A share of GPU {{ $labels.gpu }} on {{ $labels.node }} has used no compute for 8 hours."
      description: No other pod can book its memory. `gpufrac top -A --idle 8h` says whose it is.
