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
{{- range $rules := list "alerts" "usage" "compatibility" }}
{{- if get $monitoring $rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpufrac.metadata" (list $ $rules) | nindent 2 }}
  {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get (printf "monitoring/%s.yaml" $rules) | nindent 2 }}
{{- end }}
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
