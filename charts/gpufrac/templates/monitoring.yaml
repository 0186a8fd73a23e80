{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpufrac.metadata" (list $ "metrics") | nindent 2 }}
  {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpufrac
    matchExpressions:
    - {key: app.kubernetes.io/component, operator: In, values: [plugin, controller]}
  podMetricsEndpoints:
  - port: metrics
    # The namespace, pod and container on a metric are the tenant's, not the plugin's.
    honorLabels: true
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpufrac.metadata" (list $ "alerts") | nindent 2 }}
  {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpufrac.metadata" (list $ "dashboard") | nindent 2 }}
  {{- with $monitoring.dashboardLabels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  gpufrac.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
