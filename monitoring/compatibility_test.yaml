# promtool test rules monitoring/compatibility_test.yaml
rule_files: [compatibility.yaml]
tests:
- name: two replicas see a container with two shares, and one that has ended
  input_series:
  - {series: 'gpufrac_share_gpus{instance="a", booking="1", namespace="ml", pod="p", uid="u", container="c", node="n"}', values: 0.25x2}
  - {series: 'gpufrac_share_gpus{instance="b", booking="1", namespace="ml", pod="p", uid="u", container="c", node="n"}', values: 0.25x2}
  - {series: 'gpufrac_share_gpus{instance="a", booking="2", namespace="ml", pod="p", uid="u", container="c", node="n"}', values: 0.5x2}
  - {series: 'gpufrac_share_gpus{instance="a", booking="3", namespace="ml", pod="ended", uid="e", container="c", node="n"}', values: 1x2}
  - {series: 'gpufrac_share_memory_bytes{instance="a", booking="1"}', values: 1x2}
  - {series: 'gpufrac_share_memory_bytes{instance="a", booking="2"}', values: 1x2}
  - series: kube_pod_container_resource_requests{resource="nvidia_com_gpu", namespace="old", pod="q", uid="v", container="c", node="m"}
    values: 2x2
  promql_expr_test:
  # As OpenCost asks.
  - expr: avg(avg_over_time(container_gpu_allocation{container!="", container!="POD", node!=""}[2m])) by (container, pod, namespace, node)
    eval_time: 2m
    exp_samples:
    - {labels: '{namespace="ml", pod="p", container="c", node="n"}', value: 0.75}
    - {labels: '{namespace="old", pod="q", container="c", node="m"}', value: 2}

- name: a container's use has the labels and units of DCGM's exporter
  input_series:
  - {series: 'gpufrac_container_sm_utilization_ratio{namespace="ml", pod="p", node="n", gpu="0", UUID="GPU-1"}', values: 0.5x2}
  - {series: 'gpufrac_container_memory_used_bytes{namespace="ml", pod="p", node="n", gpu="0", UUID="GPU-1"}', values: 3145728x2}
  - {series: 'gpufrac_gpu_info{UUID="GPU-1", product="H100"}', values: 1x2}
  promql_expr_test:
  - expr: sum by (__name__, pod, gpu, Hostname, modelName) ({__name__=~"DCGM_.*"})
    eval_time: 2m
    exp_samples:
    - {labels: 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{pod="p", gpu="0", Hostname="n", modelName="H100"}', value: 0.5}
    - {labels: 'DCGM_FI_DEV_GPU_UTIL{pod="p", gpu="0", Hostname="n", modelName="H100"}', value: 50}
    - {labels: 'DCGM_FI_DEV_FB_USED{pod="p", gpu="0", Hostname="n", modelName="H100"}', value: 3}
