# Hourly totals for `gpufrac usage`. Keep the interval. gpufrac/usage/queries.py writes this file.
groups:
- name: gpufrac-usage
  interval: 1h
  rules:
  - record: booking:gpufrac_gpu_seconds:1h
    expr: topk by (booking) (1, max by (booking, share, namespace, pod, product) (max_over_time(gpufrac_share_gpus[145m])))
      * on (booking) group_left () ((clamp_max(max by (booking) (max_over_time(gpufrac_share_end_time_seconds[145m])),
      (time() - 600 - (time() - 600) % 3600)) - clamp_min(min by (booking) (min_over_time(gpufrac_share_start_time_seconds[145m])),
      ((time() - 600 - (time() - 600) % 3600) - 3600))) > 0)
    labels:
      what: booked
  - record: booking:gpufrac_gpu_seconds:1h
    expr: booking:gpufrac_gpu_seconds:1h{what="booked"} and on (share) avg by (share) (avg_over_time(gpufrac_share_memory_used_ratio[145m]))
    labels:
      what: measured
  - record: booking:gpufrac_gpu_seconds:1h
    expr: booking:gpufrac_gpu_seconds:1h{what="booked"} * on (share) group_left () avg by (share) (avg_over_time(gpufrac_share_memory_used_ratio[145m]))
    labels:
      what: used
  - record: booking:gpufrac_gpu_seconds:1h
    expr: booking:gpufrac_gpu_seconds:1h{what="booked"} * on (share) group_left () clamp_min(1 - 1.15 * max
      by (share) (max_over_time(gpufrac_share_memory_peak_ratio[145m])), 0)
    labels:
      what: spare
  - record: booking:gpufrac_gpu_seconds:1h
    expr: ((booking:gpufrac_gpu_seconds:1h{what="booked"} == 0) + 1) * on (booking) group_left () ((clamp_max(max
      by (booking) (max_over_time(gpufrac_share_end_time_seconds[145m])), (time() - 600 - (time() - 600) %
      3600)) - clamp_min(min by (booking) (min_over_time(gpufrac_share_start_time_seconds[145m])), ((time()
      - 600 - (time() - 600) % 3600) - 3600))) > 0)
    labels:
      what: unsized
  - record: namespace:gpufrac_gpu_seconds:1h
    expr: sum by (namespace, product, what) (booking:gpufrac_gpu_seconds:1h)
  - record: label:gpufrac_gpu_seconds:1h
    expr: sum by (key, value, namespace, product) (group by (booking, key, value) (topk by (booking, key)
      (1, sum by (booking, key, value) (count_over_time(gpufrac_share_label[145m])))) * on (booking) group_left
      (namespace, product) booking:gpufrac_gpu_seconds:1h{what="booked"})
    labels:
      what: booked
  - record: label:gpufrac_gpu_seconds:1h
    expr: sum by (key, value, namespace, product) (group by (booking, key, value) (topk by (booking, key)
      (1, sum by (booking, key, value) (count_over_time(gpufrac_share_label[145m])))) * on (booking) group_left
      (namespace, product) booking:gpufrac_gpu_seconds:1h{what="measured"})
    labels:
      what: measured
  - record: label:gpufrac_gpu_seconds:1h
    expr: sum by (key, value, namespace, product) (group by (booking, key, value) (topk by (booking, key)
      (1, sum by (booking, key, value) (count_over_time(gpufrac_share_label[145m])))) * on (booking) group_left
      (namespace, product) booking:gpufrac_gpu_seconds:1h{what="used"})
    labels:
      what: used
  - record: label:gpufrac_gpu_seconds:1h
    expr: sum by (key, value, namespace, product) (group by (booking, key, value) (topk by (booking, key)
      (1, sum by (booking, key, value) (count_over_time(gpufrac_share_label[145m])))) * on (booking) group_left
      (namespace, product) booking:gpufrac_gpu_seconds:1h{what="spare"})
    labels:
      what: spare
  - record: label:gpufrac_gpu_seconds:1h
    expr: sum by (key, value, namespace, product) (group by (booking, key, value) (topk by (booking, key)
      (1, sum by (booking, key, value) (count_over_time(gpufrac_share_label[145m])))) * on (booking) group_left
      (namespace, product) booking:gpufrac_gpu_seconds:1h{what="unsized"})
    labels:
      what: unsized
  - record: product:gpufrac_offered_gpu_seconds:1h
    expr: sum by (product) (((clamp_max(max by (node, UUID, product) (max_over_time(gpufrac_offer_end_time_seconds[145m])),
      (time() - 600 - (time() - 600) % 3600)) - clamp_min(min by (node, UUID, product) (min_over_time(gpufrac_offer_start_time_seconds[145m])),
      ((time() - 600 - (time() - 600) % 3600) - 3600))) > 0))
  - record: gpufrac:usage_hour_end_seconds
    expr: vector((time() - 600 - (time() - 600) % 3600)) and (count(namespace:gpufrac_gpu_seconds:1h) or absent(((clamp_max(max
      by (booking) (max_over_time(gpufrac_share_end_time_seconds[145m])), (time() - 600 - (time() - 600) %
      3600)) - clamp_min(min by (booking) (min_over_time(gpufrac_share_start_time_seconds[145m])), ((time()
      - 600 - (time() - 600) % 3600) - 3600))) > 0)))
