# Recording rules that show gpufrac's pods to OpenCost and to dashboards made for DCGM's exporter.
# docs/integrations/prometheus.md says when to use them, and compatibility_test.yaml holds their unit tests.
groups:
- name: gpufrac-compatibility
  rules:
  # OpenCost's own series of this name must be off, so this one also covers the device plugin's pods.
  - record: container_gpu_allocation
    expr: |-
      sum by (namespace, pod, uid, container, node) (
        topk by (booking) (1, gpufrac_share_gpus{container!="none"} and on (booking) gpufrac_share_memory_bytes)
      )
      or
      max by (namespace, pod, uid, container, node) (
        kube_pod_container_resource_requests{resource="nvidia_com_gpu"}
      )

  - record: DCGM_FI_PROF_GR_ENGINE_ACTIVE
    labels: {source: gpufrac}
    expr: |-
      label_replace(label_replace(
        max by (namespace, pod, uid, container, node, gpu, UUID) (gpufrac_container_sm_utilization_ratio)
          * on (UUID) group_left (product) topk by (UUID) (1, gpufrac_gpu_info),
        "modelName", "$1", "product", "(.*)"), "Hostname", "$1", "node", "(.*)")

  - record: DCGM_FI_DEV_GPU_UTIL
    expr: 100 * DCGM_FI_PROF_GR_ENGINE_ACTIVE{source="gpufrac"}

  - record: DCGM_FI_DEV_FB_USED
    labels: {source: gpufrac}
    expr: |-
      label_replace(label_replace(
        max by (namespace, pod, uid, container, node, gpu, UUID) (gpufrac_container_memory_used_bytes) / 2^20
          * on (UUID) group_left (product) topk by (UUID) (1, gpufrac_gpu_info),
        "modelName", "$1", "product", "(.*)"), "Hostname", "$1", "node", "(.*)")
