# Values for prometheus-adapter's Helm chart, which serve the metric that embeddings.yaml scales on.
# Prometheus must keep the plugin's own namespace and pod labels: scrape it with honorLabels.
rules:
  custom:
  - seriesQuery: gpufrac_container_sm_fraction_utilization_ratio
    resources:
      overrides:
        namespace: {resource: namespace}
        pod: {resource: pod}
    metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
